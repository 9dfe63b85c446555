"""The rewards of the `custom` task. Each judges the whole of a stated answer, so hedging earns nothing."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.numbers import read_number
from dgrpo.node.tasks.reward import expected_number, require_number
from dgrpo.node.tasks.task import Row

# A longer answer is wrong. This bounds the work on a peer's text.
MAX_STATED_CHARS = 1000

_ANSWER = "{answer}"
_LEAD = re.compile(r"^(?:(?:the )?(?:correct |final )?answer(?: is)?:? )?(?:option |choice )?")
_DECORATION = " *_()[].:\"'`"
_LATEX_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|sf)?|math(?:bf|it|rm|sf)|mbox|boxed)\s*\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"\\(?:[ ,;:!()]|q?quad|left|right)|[$~]")
_AFTER_LABEL = re.compile(r"[.):] ")


class Number:
    """The `number` reward: the answer has the same value as the row's."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings

    def validate(self, row: Row) -> None:
        require_number(row.answer, self._settings)

    def value(self, stated: str) -> Fraction | None:
        return read_number(stated)

    def score(self, row: Row, stated: str) -> float:
        return float(read_number(stated) == expected_number(row.answer))


class ExactText:
    """The `text` reward: the answer is the row's, apart from spacing and, by default, letter case."""

    def __init__(self, settings: TaskSettings) -> None:
        self._match_case = settings.match_case

    def validate(self, row: Row) -> None:
        _require_short_result(row)

    def value(self, stated: str) -> str | None:
        if len(stated) > MAX_STATED_CHARS:
            return None
        if styled := _LATEX_STYLE.fullmatch(stated.strip()):
            stated = styled[1]
        return _plain(stated) if self._match_case else _plain(stated).casefold()

    def score(self, row: Row, stated: str) -> float:
        return float(self.value(stated) == self.value(row.result))


class Choice:
    """The `choice` reward: the right label, alone or with its text in the question, as in `B. Paris`."""

    def __init__(self, settings: TaskSettings) -> None:
        self._choices = settings.choices
        self._labels = {_bare(label) for label in settings.choices} - {""}
        if len(self._labels) < len(settings.choices):
            raise InputError("task.choices must differ by more than letter case and punctuation")

    def validate(self, row: Row) -> None:
        if _bare(row.result) not in self._labels:
            raise ValueError(
                f"the answer {row.result!r:.60} is not among task.choices, which are "
                f"{', '.join(self._choices):.120}"
            )

    def value(self, stated: str) -> str | None:
        return self._label_and_text(stated)[0]

    def score(self, row: Row, stated: str) -> float:
        label, text = self._label_and_text(stated)
        if label != _bare(row.result):
            return 0.0
        listed = {parts for parts in map(self._label_and_text, row.question.splitlines()) if parts[0]}
        # If the question lists all its choices on one line, quoting that line would name them all.
        return float(not text or (len(listed) > 1 and (label, text) in listed))

    def _label_and_text(self, stated: str) -> tuple[str | None, str]:
        """Split an answer into its label, which is None if it has none, and the text after it."""
        if len(stated) > MAX_STATED_CHARS:
            return None, ""
        if _bare(stated) in self._labels:
            return _bare(stated), ""
        stated = _LEAD.sub("", _bare(_without_latex(stated).replace("*", "")))
        if _bare(stated) in self._labels:
            return _bare(stated), ""
        label, *text = map(_bare, _AFTER_LABEL.split(stated, maxsplit=1))
        return (label, "".join(text)) if label in self._labels else (None, "")


class Pattern:
    """The `pattern` reward: the whole answer matches `task.pattern`, or else the row's own pattern."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        try:
            matches = self._matcher(Row("", "1"))
        except ValueError as error:
            raise InputError(f"task.pattern: {error}") from None
        if _ANSWER in settings.pattern and (matches("1 or 2") or matches("2 or 1")):
            raise InputError("task.pattern would pay for the hedge '1 or 2'; allow less around {answer}")

    def validate(self, row: Row) -> None:
        if not self._settings.pattern or _ANSWER in self._settings.pattern:
            _require_short_result(row)
        if not self._settings.pattern:
            self._matcher(row)

    def score(self, row: Row, stated: str) -> float:
        return float(len(stated) <= MAX_STATED_CHARS and self._matcher(row)(stated))

    def _matcher(self, row: Row) -> Callable[[str], bool]:
        literal = "".join(f"\\x{{{ord(character):x}}}" for character in row.result[:MAX_STATED_CHARS])
        pattern = self._settings.pattern.replace(_ANSWER, f"(?:{literal})") or row.result
        return _compiled(pattern, self._settings.match_case)


@lru_cache(16)
def _compiled(pattern: str, match_case: bool) -> Callable[[str], bool]:
    """Return a function that says whether a whole text matches, or raise ValueError.

    Rust's engine, which pydantic carries, never backtracks. So no timeout is needed, and members agree.
    """
    try:
        # The pattern is compiled alone first, since a stray bracket would close the group that anchors it.
        for each in (pattern, rf"\A(?{'' if match_case else 'i'}:{pattern})\z"):
            validator = SchemaValidator(core_schema.str_schema(pattern=each, regex_engine="rust-regex"))
    except SchemaError as error:
        cause = str(error).splitlines()[-1].strip().removeprefix("SchemaError: ").removeprefix("error: ")
        raise ValueError(f"not a usable regular expression ({cause})") from None
    return validator.isinstance_python


def _require_short_result(row: Row) -> None:
    if not row.result:
        raise ValueError("the answer is empty")
    if len(row.result) > MAX_STATED_CHARS:
        raise ValueError(f"the answer is longer than the limit of {MAX_STATED_CHARS:,} characters")


def _without_latex(text: str) -> str:
    """Return the text without the commands that set its font or spacing, up to three deep."""
    for _ in range(3):
        text = _LATEX_STYLE.sub(r" \1 ", text)
    return _LATEX_SPACE.sub(" ", text).replace(" )", ")").replace(" .", ".").replace(" :", ":")


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _bare(text: str) -> str:
    return _plain(text).casefold().strip(_DECORATION)
