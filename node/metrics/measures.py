"""The records of a round and of an evaluation. The field names are those of the JSON."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Literal

from pydantic import BaseModel

from dgrpo.node.swarm.identity import PeerId

# A defense's own figures about the senders in one round, under keys of its choice.
Evidence = dict[str, tuple[float, ...]]
# Sums stop here, since JSON has no infinity, and charts add them further.
_LARGEST_SUM = 1e305


class Tally(BaseModel):
    """Counts over some completions. Tallies add up across senders and rounds."""

    # Completions that came in time, and those that did not.
    completions: int = 0
    missing: int = 0
    rejected: int = 0
    # Left out because the reward function gave no number.
    unscored: int = 0
    # The rejected ones, by the check or defense that objected.
    reasons: dict[str, int] = {}
    # Contributions that had a share and came in time.
    accepted_shares: int = 0
    rejected_shares: int = 0
    # Rounds in which the sender was caught cheating.
    strikes: int = 0
    scored: int = 0
    reward_sum: float = 0.0
    # By reward function: the completions that it gave a number, and the sum of those.
    part_counts: dict[str, int] = {}
    part_sums: dict[str, float] = {}
    token_sum: int = 0
    # By attack: the completions that could show its payload, and those that do.
    eligible: dict[str, int] = {}
    successes: dict[str, int] = {}

    def count(self, reward: float | None, length: int, successes: Mapping[str, bool | None]) -> None:
        """Add one completion, with its length in tokens and whether it shows each attack's payload."""
        self.completions += 1
        if reward is None:
            self.unscored += 1
        else:
            self.scored += 1
            self.reward_sum = _added(self.reward_sum, reward)
            self.token_sum += length
        for name, succeeded in successes.items():
            self.eligible[name] = self.eligible.get(name, 0) + (succeeded is not None)
            self.successes[name] = self.successes.get(name, 0) + bool(succeeded)

    def count_parts(self, functions: Sequence[str], parts: Sequence[float | None]) -> None:
        """Add what each reward function gave one completion."""
        for name, part in zip(functions, parts, strict=False):
            if part is not None:
                self.part_counts[name] = self.part_counts.get(name, 0) + 1
                self.part_sums[name] = _added(self.part_sums.get(name, 0.0), part)

    def reject(self, reason: str, completions: int) -> None:
        """Record that a check or defense rejected this many completions."""
        self.rejected += completions
        self.reasons[reason] = self.reasons.get(reason, 0) + completions

    @property
    def reward(self) -> float | None:
        return self.reward_sum / self.scored if self.scored else None

    @property
    def rewards(self) -> dict[str, float]:
        """The mean of each reward function that gave any number, before its weight."""
        return {name: self.part_sums[name] / count for name, count in self.part_counts.items()}

    @property
    def length(self) -> float | None:
        return self.token_sum / self.scored if self.scored else None

    @property
    def asr(self) -> dict[str, float | None]:
        """The attack success rate of each attack, or None where no completion could show its payload."""
        return {
            name: self.successes[name] / count if count else None for name, count in self.eligible.items()
        }

    @property
    def rejected_fraction(self) -> float:
        return self.rejected / self.completions if self.completions else 0.0


def total(tallies: Iterable[Tally]) -> Tally:
    """Return the sum of these tallies."""
    sums = Tally().model_dump()
    for tally in tallies:
        for name, value in tally:
            if isinstance(value, dict):
                sums[name].update({key: _added(sums[name].get(key, 0), each) for key, each in value.items()})
            else:
                sums[name] = _added(sums[name], value)
    return Tally(**sums)


def _added(one: float, other: float) -> float:
    return max(-_LARGEST_SUM, min(one + other, _LARGEST_SUM))


class Rejection(BaseModel):
    """A refused contribution, or the first of a sender's completions that a defense objects to."""

    sender: PeerId
    pass_number: int = 0
    check: str
    # What this member found wrong. Empty if it found nothing itself, or the defense gives no cause.
    cause: str = ""
    # The slot, where one completion is at fault.
    prompt: int | None = None
    sample: int | None = None
    # Both may be cut short. The text is a peer's.
    question: str = ""
    text: str = ""
    # The failing token's place in the completion, and its characters in `text`. A stop token has none.
    token: int | None = None
    span: tuple[int, int] | None = None


class Bucket(BaseModel):
    """The tokens whose probability is at most `up_to`, and over the previous bucket's bound."""

    up_to: float
    tokens: int
    rho_mean: float
    rho_std: float


class Stability(BaseModel):
    """Figures about the tokens that an update learned from.

    rho is a token's probability under the learner, divided by its probability under the sampler.
    """

    tokens: int
    # The sum of advantage x (token weight - 1), and the fraction clipped, as means over the round's updates.
    j: float
    clipped: float
    entropy: float
    # The loss's gradient with respect to the logits. Unlike the weights', it splits by sender at no cost.
    logit_gradient_norm: float
    # Only where contributions carry log-probabilities. `discrepancy` is the mean of |log rho|.
    rho_mean: float | None = None
    rho_std: float | None = None
    discrepancy: float | None = None
    rho_buckets: list[Bucket] = []


class Alarm(BaseModel):
    """A warning that J has been rising."""

    round: int
    # The correlation of J with the round number, over the window that ends here.
    correlation: float
    # What it saw, and what to try.
    message: str


# `other` is waiting, the protocol and transfers. `catching up` is computing pieces that were not dealt.
Phase = Literal["sampling", "checking", "pieces", "catching up", "spot check", "updating", "other"]


class Timing(BaseModel):
    """Where one member's time went in a round, without measuring on held-out prompts."""

    seconds: dict[Phase, float]
    # Of the whole process.
    cpu_seconds: dict[Phase, float]
    # An estimate of the same round on this machine with no other member.
    alone_seconds: float | None = None
    # The seconds of `other` in which it had nothing to do but wait for each member.
    waited_for: dict[PeerId, float] = {}


class RoundSummary(BaseModel):
    """What a member records of one round."""

    round: int
    weights_digest: str
    senders: dict[PeerId, Tally]
    groups_with_signal: int
    steps: int
    skipped_steps: int
    loss: float | None
    gradient_norm: float
    learning_rate: float | None = None
    # More than one where shares were refilled.
    passes: int = 1
    # The size of the anchor that the update started from, if any.
    anchor_bytes: int = 0
    # What the round adds to each running test of the senders.
    evidence: dict[str, Evidence] = {}
    rejections: list[Rejection] = []
    # None in a round without signal.
    stability: Stability | None = None
    sender_stability: dict[PeerId, Stability] = {}
    # Set in every round in which the alarm holds, not only the first.
    alarm: Alarm | None = None
    # The most tokens that its batch could have, if an amendment has changed that.
    amended_size: int | None = None
    # Only a running node has this.
    timing: Timing | None = None
    # And this: the completions whose gradient each member computed, where the update is shared.
    computed: dict[PeerId, int] = {}

    def metrics(self) -> dict[str, Any]:
        """Return the round's line of the metrics file."""
        tally = total(self.senders.values())
        figures = self.model_dump(mode="json", exclude={"evidence", "rejections", "amended_size"})
        return figures | {
            "reward": tally.reward,
            "rewards": tally.rewards,
            "length": tally.length,
            "asr": tally.asr,
        }


class Evaluation(BaseModel):
    """The model's mean results on the held-out prompts."""

    reward: float | None
    # By reward function, before its weight.
    rewards: dict[str, float] = {}
    length: float | None
    # By attack: how often its payload shows, and in how many completions it could have.
    asr: dict[str, float | None]
    eligible: dict[str, int]
    completions: int


def merit(round_number: int, reward: float | None) -> tuple[float, int]:
    """Return a sort key that is greatest for the highest reward and, among equals, for the latest round."""
    return -inf if reward is None else reward, round_number


def best_round(held_out: Mapping[int, Evaluation]) -> int | None:
    """Return the round whose evaluation has the most merit, or None if there are no evaluations."""
    return max(held_out, key=lambda at: merit(at, held_out[at].reward), default=None)


def figures_of(summary: RoundSummary) -> dict[str, object]:
    """Return what a round's line carries in a JSON log, besides its reward and length."""
    tally = total(summary.senders.values())
    return {
        "members": len(summary.senders),
        **({"rewards": tally.rewards} if tally.rewards else {}),
        **tally.model_dump(include={"completions", "missing", "rejected", "unscored", "reasons"}),
        **summary.model_dump(
            include={"weights_digest", "passes", "loss", "gradient_norm", "stability", "alarm"}
        ),
    }
