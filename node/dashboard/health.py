"""Whether a node is working, judged from its status and from how long ago it wrote it."""

from typing import Literal

from pydantic import BaseModel

from dgrpo.node.daemon.status import Status

# A running node writes its status twice a second, whatever it computes or waits for.
STALE_SECONDS = 30.0


class Health(BaseModel):
    """The body of `/health`."""

    version: Literal[1] = 1
    ok: bool
    phase: str
    reason: str
    round: int | None = None


def health_of(now: Status, age_seconds: float) -> Health:
    if not now.running:
        return Health(ok=False, phase="stopped", reason=now.state, round=now.round)
    if now.state.startswith("starting"):
        return Health(ok=False, phase="starting", reason=now.state, round=now.round)
    if age_seconds > STALE_SECONDS:
        reason = f"the node has not written its status for {age_seconds:.0f} s"
        return Health(ok=False, phase="silent", reason=reason, round=now.round)
    return Health(ok=True, phase="training", reason=now.state, round=now.round)
