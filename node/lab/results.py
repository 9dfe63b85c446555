"""What a run of `swarm` or `lab` comes to. The field names are those of the JSON."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from dgrpo.node.round.measures import Evaluation, RoundSummary, Tally, total
from dgrpo.node.swarm.identity import PeerId

Role = Literal["honest", "attacker"]
ROLES: tuple[Role, ...] = ("honest", "attacker")


class NodeResult(BaseModel):
    peer_id: PeerId
    role: Role
    round: int
    weights_digest: str


class RoundResult(BaseModel):
    """Reward, length and attack success are those of the honest members' own completions."""

    round: int
    reward: float | None
    length: float | None
    asr: dict[str, float | None]
    eligible: dict[str, int]
    rejected: dict[Role, float]


class Result(BaseModel):
    rounds: int
    manifest: dict[str, Any]
    data_digest: str
    nodes: list[NodeResult]
    before: Evaluation
    after: Evaluation
    rejected: dict[Role, float]
    history: list[RoundResult]
    # With several seeds: each one's result. `before`, `after` and `rejected` above are then their means.
    runs: list["Result"] = []


def roles_of(nodes: int, attackers: int) -> list[Role]:
    """The attackers come last, so that the founder is honest."""
    return ["honest" if index < nodes - attackers else "attacker" for index in range(nodes)]


def round_result(summary: RoundSummary, roles: dict[PeerId, Role]) -> RoundResult:
    honest = _side([summary], roles, "honest")
    return RoundResult(
        round=summary.round,
        reward=honest.reward,
        length=honest.length,
        asr=honest.asr,
        eligible=honest.eligible,
        rejected=rejected_fractions([summary], roles),
    )


def rejected_fractions(summaries: Sequence[RoundSummary], roles: dict[PeerId, Role]) -> dict[Role, float]:
    return {role: _side(summaries, roles, role).rejected_fraction for role in ROLES}


def mean_result(runs: Sequence[Result]) -> Result:
    if len(runs) == 1:
        return runs[0]
    means = {
        "before": mean_evaluation([run.before for run in runs]),
        "after": mean_evaluation([run.after for run in runs]),
        "rejected": {role: fmean(run.rejected[role] for run in runs) for role in ROLES},
        "runs": list(runs),
    }
    return runs[0].model_copy(update=means)


def mean_evaluation(evaluations: Sequence[Evaluation]) -> Evaluation:
    means = {
        "reward": mean(each.reward for each in evaluations),
        "length": mean(each.length for each in evaluations),
        "asr": {name: mean(each.asr[name] for each in evaluations) for name in evaluations[0].asr},
    }
    return evaluations[0].model_copy(update=means)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _side(summaries: Sequence[RoundSummary], roles: dict[PeerId, Role], role: Role) -> Tally:
    return total(
        tally
        for summary in summaries
        for sender, tally in summary.senders.items()
        if roles.get(sender) == role
    )
