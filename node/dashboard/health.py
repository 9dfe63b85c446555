"""Whether a node is working, judged from its status and from how long ago it wrote it."""

from typing import Literal

from pydantic import BaseModel

from dgrpo.node.daemon.observing import STALE_SECONDS
from dgrpo.node.daemon.status import CONNECTED, PeerStatus, Phase, Status


class Health(BaseModel):
    """The body of `/health`."""

    version: Literal[1] = 1
    ok: bool
    # `unknown` if the status is stale or unreadable.
    phase: Phase | Literal["unknown"]
    reason: str
    round: int | None = None


def health_of(now: Status, age_seconds: float) -> Health:
    """A wait is part of the work while enough members answer to end it. So is a founder's wait for its first
    members, which a container's health check may be holding back."""
    health = Health(
        ok=now.phase not in ("starting", "stopped"), phase=now.phase, reason=now.state, round=now.round
    )
    reached, quorum = sum(map(is_reached, now.peers)), now.members - now.tolerated_absentees
    if health.ok and age_seconds > STALE_SECONDS:
        health.ok, health.phase = False, "unknown"
        health.reason = f"the node has not written its status for {age_seconds:.0f} s; it is hung or starting"
    elif now.phase == "waiting" and reached < quorum:
        health.ok = False
        health.reason = f"{reached} of {now.members} members answer, and {quorum} must; {now.state}"
    return health


def is_reached(peer: PeerStatus) -> bool:
    return peer.me or peer.link == CONNECTED
