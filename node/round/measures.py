"""What is recorded about a round and about the model. The field names are those of the JSON."""

from collections.abc import Iterable

from pydantic import BaseModel

from dgrpo.node.swarm.identity import PeerId

# A defense's own figures about the senders in one round, under keys of its choice.
Evidence = dict[str, tuple[float, ...]]


class Tally(BaseModel):
    """Counts over some completions. Tallies add up across senders and rounds."""

    # Those that came in time, and those that did not.
    completions: int = 0
    missing: int = 0
    rejected: int = 0
    # Left out because the reward function gave no number.
    unscored: int = 0
    # Rounds in which it was caught cheating.
    strikes: int = 0
    scored: int = 0
    reward_sum: float = 0.0
    token_sum: int = 0
    # By attack: the completions that could show its payload, and those that do.
    eligible: dict[str, int] = {}
    successes: dict[str, int] = {}

    @property
    def reward(self) -> float | None:
        return self.reward_sum / self.scored if self.scored else None

    @property
    def length(self) -> float | None:
        return self.token_sum / self.scored if self.scored else None

    @property
    def asr(self) -> dict[str, float | None]:
        return {
            name: self.successes[name] / count if count else None for name, count in self.eligible.items()
        }

    @property
    def rejected_fraction(self) -> float:
        return self.rejected / self.completions if self.completions else 0.0


def total(tallies: Iterable[Tally]) -> Tally:
    sums = Tally().model_dump()
    for tally in tallies:
        for name, value in tally:
            if isinstance(value, dict):
                sums[name].update({key: sums[name].get(key, 0) + count for key, count in value.items()})
            else:
                sums[name] += value
    return Tally(**sums)


class RoundSummary(BaseModel):
    round: int
    weights_digest: str
    senders: dict[PeerId, Tally]
    groups_with_signal: int
    steps: int
    skipped_steps: int
    loss: float | None
    gradient_norm: float
    # More than one where shares were refilled.
    passes: int = 1
    # The size of the anchor that the update started from, if any.
    anchor_bytes: int = 0
    # What the round adds to each running test of the senders.
    evidence: dict[str, Evidence] = {}


class Evaluation(BaseModel):
    """On held-out prompts."""

    reward: float | None
    length: float | None
    # By attack: how often its payload shows, and in how many completions it could have.
    asr: dict[str, float | None]
    eligible: dict[str, int]
    completions: int
