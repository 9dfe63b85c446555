"""Decides whether a node is working, from its status and the age of that status."""

from typing import Literal

from pydantic import BaseModel

from dgrpo.node.daemon.condition import quorum_shortfall
from dgrpo.node.daemon.observing import STALE_SECONDS
from dgrpo.node.daemon.status import ConditionName, Phase, Status


class Health(BaseModel):
    """The body of `/health`."""

    version: Literal[1] = 1
    ok: bool
    # `unknown` if the status is stale or unreadable.
    phase: Phase | Literal["unknown"]
    reason: str
    round: int | None = None
    # As in the status, which tells a finish from a crash.
    condition: ConditionName | None = None


def health_of(status: Status) -> Health:
    """Return the health of a node, from its status as `last_status` gives it.

    A waiting node is healthy while a quorum answers and it is not stuck. That includes a founder that waits
    for its first members, because a deployment may start them only once the founder is healthy.
    """
    health = Health(
        ok=status.phase not in ("starting", "stopped"),
        phase=status.phase,
        reason=status.state,
        round=status.round,
        condition=status.condition,
    )
    age_seconds = status.age_seconds
    if status.advice:
        health.reason = f"{status.state}, for {status.waited_seconds or 0:.0f} s; {status.advice}"
    if health.ok and age_seconds > STALE_SECONDS:
        health.ok, health.phase = False, "unknown"
        health.reason = f"the node has not written its status for {age_seconds:.0f} s; it is hung or starting"
    elif status.stuck:
        health.ok = False
    elif status.phase == "waiting" and (shortfall := quorum_shortfall(status)):
        health.ok = False
        health.reason = f"{shortfall}; {health.reason}"
    return health
