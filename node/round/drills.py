"""What an attack and a defense are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from dgrpo.node.round.local import LocalJudge
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.manifest import JudgeSettings, SamplingSettings
from dgrpo.node.swarm.records import Completion
from dgrpo.node.tasks.task import Row

if TYPE_CHECKING:
    from dgrpo.node.policy.model import Model, Tokens
    from dgrpo.node.round.trainer import Trainer


class Attack(Protocol):
    """Built from the manifest by its `dgrpo.attacks` entry point. Importing it must not import torch."""

    # The settings under which it shows on the default preset.
    drill: ClassVar[Mapping[str, Any]]

    def contribute(self, trainer: "Trainer", share: Share) -> list[Completion]:
        """What to send in place of honest samples: one completion for each slot."""

    def succeeded(self, row: Row, text: str) -> bool | None:
        """Whether a completion shows the payload, or None if it could not have."""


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


class Defense(Protocol):
    # Whether a completion that it objects to is left out. Otherwise its reward is multiplied by zero.
    drops: ClassVar[bool]

    def accepts(self, cases: Sequence[Case]) -> list[bool]: ...
