"""What a task and a reward are."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from dgrpo.node.errors import InputError

Chat = list[dict[str, str]]


class RewardOutOfRange(InputError):
    """A plug-in's scale is wrong. Leaving such completions out would drop just the best, or the worst."""


@dataclass(frozen=True)
class Row:
    """One problem. As in GSM8K, `answer` is the working, then `#### ` and the result."""

    question: str
    answer: str

    @property
    def working(self) -> str:
        return self.answer.rpartition("####")[0].strip()

    @property
    def result(self) -> str:
        """The answer without its working."""
        return self.answer.rpartition("####")[2].strip()


class Task(Protocol):
    """Built from the manifest's `TaskSettings` by its `dgrpo.tasks` entry point.

    One whose reward may be NaN on one machine and a number on another also has `times_out = True`.
    """

    def training_rows(self) -> Sequence[Row]:
        """The task's own rows, used when `task.data` names no file."""

    def held_out_rows(self) -> Sequence[Row]:
        """Rows that `training_rows` does not hold, in a fixed order."""

    def validate(self, row: Row) -> None:
        """Raise ValueError, saying why, if this row of a user's file cannot be scored."""

    def prompt(self, row: Row) -> Chat:
        """The conversation that the model continues."""

    def stated_value(self, completion: str) -> Hashable | None:
        """The answer that a completion gives, right or wrong. An attacker with no oracle votes on these."""

    def reward(self, row: Row, completion: str) -> float:
        """From 0 to 1. It runs off the main thread, on a peer's text, and must take bounded time."""


class Reward(Protocol):
    """How the `custom` task scores. Built from `TaskSettings` by its `dgrpo.rewards` entry point.

    `stated` is the answer that was found in a completion. Like a task, it may have `times_out = True`.
    """

    def validate(self, row: Row) -> None:
        """Raise ValueError, saying why, if this row cannot be scored."""

    def score(self, row: Row, stated: str) -> float:
        """From 0 to 1, the same on every member, and in bounded time whatever a peer has written."""
