"""Puts a status's figures into the words that the terminal and the dashboard both show."""

from dgrpo.node.daemon.status import Delay, Speed, Status
from dgrpo.node.metrics.measures import Phase

PHASE_NAMES: dict[Phase, str] = {
    "sampling": "sampling",
    "checking": "checking",
    "pieces": "gradients",
    "catching up": "recomputing",
    "spot check": "spot checks",
    "updating": "updating",
    "other": "waiting and network",
}
# By check: a label, and a sentence for whoever has not read the manual.
_CHECKS = {
    "seed": ("not the model's text", "the text is not what the model writes with the seed that was dealt"),
    "logprobs": ("false probabilities", "the probabilities sent with the text are not the model's"),
    "shape": ("malformed", "what was sent is not a well-formed answer to the questions that were dealt"),
    "gradient": ("false gradient", "its gradient is not what the other members computed from the same text"),
    "equivocation": ("signed twice", "it signed two different messages where only one is allowed"),
    "logit": ("impossible token", "the text has a token that this node's model could not have sampled"),
    "length": ("too long", "this sender's winning answers are longer than the other members'"),
    "outlier": ("outlying reward", "its reward is far from those of the other answers to the question"),
    "judge": ("refused by the judge", "the judge model read the answer and turned it down"),
    "self-judge": ("refused by the model", "the model in training read the answer and turned it down"),
    "unsure": ("no verdict", "the judge gave no verdict, so the answer was left out; that is not cheating"),
}


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def speedup_text(status: Status) -> str:
    """Return how the swarm compares with this machine alone. The status must have a speed."""
    assert status.speed
    speedup, alone = status.speed.speedup, status.speed.alone_seconds
    if status.members == 1:
        return "this node trains alone"
    if not (speedup and alone):
        return "the speed-up is unknown, since this node has had too little work to time"
    if round(speedup, 1) > 1:
        gain = f"about {speedup:.1f} times as fast as"
    else:
        gain = "slower than" if round(speedup, 1) < 1 else "no faster than"
    return (
        f"{gain} this machine alone, which would take an estimated {seconds_text(alone)} with no other load"
    )


def liars_text(status: Status) -> str:
    """Return who computes the update, and how many liars that withstands."""
    if status.tolerated_liars:
        liars = f"up to {status.tolerated_liars} may lie"
    else:
        liars = "no liar is tolerated" + ("" if status.replicas == 1 < status.members else " below 4")
    if status.replicas is None or status.members == 1:
        return liars
    if status.replicas < status.members:
        return f"each piece of the update is computed by {status.replicas} (replicas); {liars}"
    return f"each computes the whole update; {liars}"


def duration_text(seconds: float) -> str:
    """Return an estimate, no finer than it deserves."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes, hours = round(seconds / 60), round(seconds / 3600)
    if minutes < 90:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min" if hours < 48 else f"{hours // 24:,} days {hours % 24} h"


def round_text(status: Status) -> str:
    """Return the last round applied and, if the run has an end, how many there will be."""
    return f"{status.round:,}" + ("" if status.last_round is None else f" of {status.last_round:,}")


def time_parts(speed: Speed) -> list[tuple[str, float]]:
    """Return the name and the fraction of each part of a round's time, in the round's order."""
    whole = sum(speed.phases.values())
    return [
        (name, speed.phases[phase] / whole) for phase, name in PHASE_NAMES.items() if speed.phases.get(phase)
    ]


def delay_text(delay: Delay, status: Status) -> str:
    """Return what a member has cost the latest rounds, to follow its name."""
    assert status.work
    costs = []
    if delay.seconds:
        costs.append(
            f"kept this node waiting for {seconds_text(delay.seconds)}, {delay.fraction:.0%} of its time"
        )
    if delay.late_rounds:
        costs.append(f"was too late for {delay.late_rounds} of the last {status.work.rounds} rounds")
    return ", and ".join(costs)


def check_label(check: str) -> str:
    """Return a few words for what a check found. A plug-in's check goes by its own name."""
    return _CHECKS[check][0] if check in _CHECKS else f"failed {check}"


def check_meaning(check: str) -> str:
    return _CHECKS[check][1] if check in _CHECKS else f"the defense {check} objected to it"
