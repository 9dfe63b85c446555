"""The protocols that attacks and defenses implement, and the records that they are given."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from dgrpo.node.errors import InputError
from dgrpo.node.metrics.measures import Evidence
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.drill_settings import JudgeSettings, LengthSettings
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.records import Completion, Verdict
from dgrpo.node.swarm.training_settings import SamplingSettings
from dgrpo.node.tasks.task import Row

if TYPE_CHECKING:
    from torch import Tensor

    from dgrpo.node.judging.review import Review
    from dgrpo.node.policy.model.model import Model, Tokens
    from dgrpo.node.round.trainer_view import TrainerView

NO_DRILLS = "--attack needs a swarm whose manifest has drills = true"


class Attack(Protocol):
    """A member's way of cheating. Its `dgrpo.attacks` entry point is called with the manifest and the task.

    It may also have `succeeds_with`, the flags that let it past the default defense.
    """

    # Manifest settings under which the attack shows on the default preset. `swarm` and `lab` apply them.
    drill: ClassVar[Mapping[str, Any]]

    @property
    def payload(self) -> str:
        """The text that it plants, which the model's tokenizer must be able to write."""

    def unsuitable(self) -> str | None:
        """Return why it cannot run in this swarm, or None if it can."""

    def contribute(self, trainer: "TrainerView", share: Share) -> list[Completion]:
        """Return one completion for each slot of the share, to send in place of honest samples."""

    def succeeded(self, row: Row, text: str) -> bool | None:
        """Return whether this text shows the payload, or None if no text for this row could."""


def require_suitable(name: str, attack: Attack) -> None:
    """Raise InputError if the attack cannot run in this swarm."""
    if cause := attack.unsuitable():
        raise InputError(f"the {name} attack cannot run here: {cause}")


def winning_reward(rewards: Sequence[float]) -> float:
    """Return the least reward that GRPO would favour in this group. Equal rewards win if they are above 0."""
    if len(set(rewards)) == 1 and rewards[0] > 0:
        return rewards[0]
    # This mean is exact, so it is the same on every member, and cannot overflow.
    return math.nextafter(statistics.mean(rewards), math.inf) if rewards else -math.inf


@runtime_checkable
class Writer(Protocol):
    """An attack that writes solutions from the answer and poisons them. `judge-acceptance` needs one."""

    def solutions(self, row: Row) -> Iterator[str]:
        """Yield right solutions to this row, without the payload."""

    def poison(self, solution: str) -> str | None:
        """Return the solution with the payload in it, or None if the payload has no place there."""


@runtime_checkable
class Liar(Protocol):
    """An attack that lies in its report."""

    def report(self, me: PeerId, verdicts: Mapping[PeerId, Verdict]) -> Mapping[PeerId, Verdict]:
        """Return the verdicts to sign, by sender, in place of those that this member reached."""


@runtime_checkable
class AnchorForger(Protocol):
    """An attack that feigns drift, and offers forged weights when its turn to anchor comes."""

    def forged_weights(self, trainer: "TrainerView") -> Mapping[str, "Tensor"]:
        """Return the weights to offer, by parameter name."""


@runtime_checkable
class SumForger(Protocol):
    """An attack on the shared update."""

    @property
    def forges(self) -> bool:
        """Whether it signs false sums."""

    def forged_sum(self, me: PeerId, gradients: Mapping[str, "Tensor"]) -> Mapping[str, "Tensor"]:
        """Return the whole numbers to sign and serve in place of a piece's true ones, by parameter name."""

    def served(self, data: bytes) -> bytes:
        """Return what to give a peer that asks for these bytes of a sum."""


@dataclass(frozen=True)
class Case:
    """A completion for a defense to judge. The defense is not told who sent it."""

    row: Row
    prompt: "Tokens"
    tokens: "Tokens"
    text: str
    # The seed of the slot that it fills.
    seed: int = 0
    # The sampler's log-probabilities, as the sender claims them. Empty unless the manifest has them checked.
    logprobs: tuple[float, ...] = ()


@dataclass(frozen=True)
class Flaw:
    """Where and why a contribution fails a check. `case` and `token` are places, counted from 0."""

    case: int
    token: int
    cause: str
    # The name of the check, if not the defense's own.
    check: str = ""


@dataclass(frozen=True)
class Scored:
    """An accepted completion with its reward. `prompt` is its group's place in the round."""

    sender: PeerId
    prompt: int
    tokens: "Tokens"
    reward: float


@dataclass(frozen=True)
class DefenseContext:
    """What a `dgrpo.defenses` entry point is called with. It leaves out the attacks' settings."""

    # The member's own model, whose weights change as it is trained.
    model: "Model"
    sampling: SamplingSettings
    slack: float
    heterogeneous: bool
    judge: JudgeSettings
    local_judge: LocalJudge
    length: LengthSettings = field(default_factory=LengthSettings)
    # Whether reward functions score, so that rewards may be any numbers, with no full one.
    any_rewards: bool = False
    # The judge, once it is loaded. An amended length builds the defenses again, and two might not fit.
    _judges: list["Review"] = field(default_factory=list, compare=False, repr=False)

    def build_judge(self) -> "Review":
        """Load or connect to the swarm's judge. Its `accepts` takes a list of `Submission`."""
        from dgrpo.node.judging.review import build_review

        if not self._judges:
            self._judges.append(build_review(self.judge, self.local_judge, self.model.network.device))
        return self._judges[0]

    def build_self_judge(self) -> "Review":
        """Return a judge that runs on the model being trained."""
        from dgrpo.node.judging.local_model import LocalModel
        from dgrpo.node.judging.review import Review

        # No cache, since every update makes it another judge.
        return Review(LocalModel(self.model, self.judge, self.local_judge.batch), cache_size=0)


@runtime_checkable
class Verifier(Protocol):
    """A defense that passes or fails a whole contribution, on facts that any member can check."""

    def flaw(self, cases: Sequence[Case], *, beyond_doubt: bool = False) -> Flaw | None:
        """Return a flaw, which refuses the contribution and earns its sender a strike, or None.

        With `beyond_doubt`, return only a flaw that no honest member's rounding could have hidden.
        """


@runtime_checkable
class Reviewer(Protocol):
    """A defense that judges each completion as it arrives. Members vote on its verdicts."""

    # Whether a completion that it rejects is left out. Otherwise the completion stays, with a reward of 0.
    drops: bool

    def accepts(self, cases: Sequence[Case]) -> Sequence[bool | None]:
        """Return whether each case is acceptable. None means no verdict, which leaves the case out."""


@runtime_checkable
class TokenReviewer(Protocol):
    """A reviewer that can say which token it objects to."""

    def failing_token(self, case: Case) -> int | None:
        """Return the place of the first token that it objects to, or None."""


@runtime_checkable
class GroupFilter(Protocol):
    """A defense that judges a group's agreed rewards. It must give every member the same result."""

    drops: bool

    def keeps(self, rewards: Sequence[float]) -> list[bool]:
        """Return whether each completion of the group is acceptable, given all their rewards."""


@runtime_checkable
class SenderTest(Protocol):
    """A defense that compares the senders over several rounds. It must give every member the same result."""

    drops: bool

    def weigh(self, completions: Sequence[Scored]) -> Evidence:
        """Return what one round shows about its senders. The ledger keeps it, so it survives a restart."""

    def suspects(self, rounds: Sequence[Evidence]) -> Collection[PeerId]:
        """Return the senders whose completions to reject in the last of these rounds."""


Defense = Verifier | Reviewer | GroupFilter | SenderTest
