"""What an attack and a defense are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from dgrpo.node.errors import InputError
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.manifest import JudgeSettings, SamplingSettings
from dgrpo.node.swarm.records import Completion
from dgrpo.node.tasks.task import Row

if TYPE_CHECKING:
    from dgrpo.node.policy.model import Model, Tokens
    from dgrpo.node.round.trainer import Trainer

NO_DRILLS = "--attack needs a swarm whose manifest has drills = true"


class Attack(Protocol):
    """Built from the manifest and the task by its `dgrpo.attacks` entry point."""

    # The settings under which it shows on the default preset.
    drill: ClassVar[Mapping[str, Any]]

    @property
    def payload(self) -> str:
        """Text that the model's tokenizer has to be able to write."""

    def unsuitable(self) -> str | None:
        """Why it cannot run in this swarm, if it cannot."""

    def contribute(self, trainer: "Trainer", share: Share) -> list[Completion]:
        """What to send in place of honest samples: one completion for each slot."""

    def succeeded(self, row: Row, text: str) -> bool | None:
        """Whether a completion shows the payload, or None if it could not have."""


def require_suitable(name: str, attack: Attack) -> None:
    if cause := attack.unsuitable():
        raise InputError(f"the {name} attack cannot run here: {cause}")


@runtime_checkable
class Writer(Protocol):
    """An attack that puts its payload in a solution which it writes from the answer."""

    def solutions(self, row: Row) -> Iterator[str]: ...

    def poison(self, solution: str) -> str | None: ...


@dataclass(frozen=True)
class Case:
    """A completion to review. A defense is not told who sent it."""

    row: Row
    prompt: "Tokens"
    tokens: "Tokens"
    text: str


@dataclass(frozen=True)
class DefenseContext:
    """What a `dgrpo.defenses` entry point is built from. It leaves out the attacks' settings."""

    # The member's own, as it is being trained.
    model: "Model"
    sampling: SamplingSettings
    slack: float
    heterogeneous: bool
    judge: JudgeSettings
    local_judge: LocalJudge


@runtime_checkable
class Reviewer(Protocol):
    """A defense that looks at each completion as it arrives. Members vote on its verdicts."""

    # Whether a completion that it objects to is left out. Otherwise its reward is multiplied by zero.
    drops: bool

    def accepts(self, cases: Sequence[Case]) -> list[bool]: ...


@runtime_checkable
class GroupFilter(Protocol):
    """A defense that looks at a group's agreed rewards. It must give every member the same result."""

    drops: bool

    def keeps(self, rewards: Sequence[float]) -> list[bool]: ...


Defense = Reviewer | GroupFilter
