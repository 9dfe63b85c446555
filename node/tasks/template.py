"""Fills in `task.prompt`. It may be a peer's, so str.format, which reads attributes, will not do."""

import re
from collections.abc import Mapping

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.task_settings import TaskSettings

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        # In order, with repeats.
        self.columns = [self._column(name) for name in _PLACEHOLDER.findall(settings.prompt) if name]
        if not self.columns:
            raise InputError(
                "task.prompt names no column, so every row would ask the same; put {question} in it"
            )

    def most_characters(self, cells: Mapping[str, str]) -> int:
        return len(self._settings.prompt) + sum(len(cells[column]) for column in self.columns)

    def fill(self, cells: Mapping[str, str]) -> str:
        if not any(cells[column].strip() for column in self.columns):
            raise ValueError("the question is empty")
        return _PLACEHOLDER.sub(
            lambda found: cells[self._column(found[1])] if found[1] else found[0][0], self._settings.prompt
        )

    def _column(self, name: str) -> str:
        return self._settings.question_column if name == "question" else name
