"""Names the state that a node is in, as the terminal and the dashboard both show it."""

import re
from typing import Literal, NamedTuple

from dgrpo.node.daemon.status import KILLED, STOPPED, UNMEASURED, ConditionName, Status
from dgrpo.node.daemon.wording import seconds_text
from dgrpo.node.protocol.context import SERVING

# A running node writes its status every second, whatever it computes or waits for.
SILENT_SECONDS = 10.0

Tone = Literal["good", "done", "slow", "bad", "idle"]


class Condition(NamedTuple):
    name: ConditionName
    tone: Tone
    # What the node is doing, or how it ended, and what to do next. It may quote a peer.
    detail: str


def condition_of(status: Status) -> Condition:
    """Return the condition of a node, from its status as `observe` gives it."""
    was_put_out = status.peer_id in status.evicted or status.peer_id in status.removed
    if status.phase == "stopped" or (status.phase == "stopping" and was_put_out):
        return _ending(status)
    if status.age_seconds > SILENT_SECONDS:
        return Condition(
            "silent",
            "bad",
            f"no word for {seconds_text(status.age_seconds)}; it is suspended, or is frozen, "
            "in which case it will end and log where",
        )
    doing = activity_text(status)
    if status.state == SERVING:
        return Condition("finished", "done", doing)
    if status.phase == "starting":
        return Condition("starting", "slow", doing)
    if status.last_round is not None and status.round >= status.last_round and not status.stuck:
        return Condition("finishing", "good", doing)
    if status.phase == "stopping":
        return Condition("stopping", "idle", doing)
    if status.phase == "waiting" and (shortfall := quorum_shortfall(status)):
        return Condition("no quorum", "bad", status.advice if status.stuck and status.advice else shortfall)
    if status.stuck:
        return Condition("stuck", "bad", doing)
    return Condition(status.phase, "good" if status.phase == "training" else "slow", doing)


def quorum_shortfall(status: Status) -> str | None:
    """Return how many voters answer and how many must, if too few do."""
    voters = [peer for peer in status.peers if peer.votes]
    reached, quorum = sum(each.is_reached for each in voters), len(voters) - status.tolerated_absentees
    return f"{reached} of {len(voters)} members answer, and {quorum} must" if reached < quorum else None


def activity_text(status: Status) -> str:
    """Return the node's step without the open round's number, which is one past the round that is shown."""
    open_round = rf"round (?:{status.round}|{status.round + 1})\b"
    return re.sub(rf"^{open_round} is |(?: on| of|(?<=^sampling)) {open_round}", "", status.state, count=1)


def _ending(status: Status) -> Condition:
    me, resume = status.peer_id, "`dgrpo-node start` resumes it"
    export = "`dgrpo-node export` writes the model"
    if me in status.evicted:
        return Condition(
            "evicted",
            "bad",
            "the members put this node out for cheating; `dgrpo-node replay` checks the evidence",
        )
    if me in status.removed:
        return Condition(
            "removed",
            "idle",
            f"this node is out of the swarm; {export}",
        )
    if status.halted_at is not None:
        return Condition(
            "halted",
            "bad",
            f"the members agreed to halt on the stability alarm; round {status.halted_at} was the last good "
            "one, and `dgrpo-node fork` goes on from it",
        )
    if status.state == KILLED:
        return Condition("crashed", "bad", f"it {KILLED}, as after a kill or a power cut; {resume}")
    if status.state.startswith(f"{STOPPED}: "):
        return Condition("failed", "bad", status.state.removeprefix(f"{STOPPED}: "))
    if status.state.startswith(UNMEASURED):
        return Condition("stopped", "idle", f"it {status.state}; {resume}")
    if status.last_round is not None and status.round >= status.last_round:
        why = (
            "the founder ended the run"
            if status.stop_round == status.last_round
            else "all its rounds are done"
        )
        return Condition("finished", "done", f"{why}; {export}")
    if status.asked_to == "leave":
        return Condition("left", "idle", export)
    return Condition("paused" if status.asked_to else "stopped", "idle", resume)
