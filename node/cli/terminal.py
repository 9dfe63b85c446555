"""Output, logs and progress: live on a terminal, and plain lines or JSON elsewhere."""

import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from dgrpo.node.errors import InputError
from dgrpo.node.escaping import escaped

log = logging.getLogger(__name__)

LOG_FORMAT_VARIABLE = "DGRPO_LOG_FORMAT"
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 60
_PIPE_WIDTH = 10_000


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def printable(text: str) -> str:
    """One line, with no terminal escapes: parts of it may be a peer's or a file's."""
    return escaped(text)


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for heading in headings:
        made.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    made = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in lines:
        made.add_row(Text(printable(label)), Text(printable(value)))
    return made


def print_view(view: RenderableType) -> None:
    """In a pipe, lines are neither wrapped nor padded, so that they can be searched."""
    if sys.stdout.isatty():
        Console().print(view)
        return
    for line in Console(width=_PIPE_WIDTH).render_lines(view, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_view(table(headings, rows))


def print_json(model: BaseModel, **selection: Any) -> None:
    """In ASCII, since a terminal obeys some controls that JSON need not escape."""
    print(json.dumps(json.loads(model.model_dump_json(**selection))), flush=True)


def keep_showing(view: Callable[[], RenderableType], every: float) -> None:
    """Until it is interrupted: in place on a terminal, and elsewhere one after another."""
    if Console().is_interactive and sys.stdout.isatty():
        with Live(view(), auto_refresh=False) as live:
            while True:
                time.sleep(every)
                live.update(view(), refresh=True)
    while True:
        print_view(Group(time.strftime("%H:%M:%S"), view(), ""))
        sys.stdout.flush()
        time.sleep(every)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the live view replaces it to keep lines above itself.
        # One write, so that the lines of two threads do not mix.
        sys.stderr.write(self.format(record) + "\n")

    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        return f"{time.strftime('%H:%M:%S')} {level}{printable(record.getMessage())}"


class _JsonLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = logging.Formatter().formatException(record.exc_info)
        return json.dumps(to_jsonable_python(line, inf_nan_mode="null"))


def show_logs(log_format: LogFormat | None = None) -> None:
    """By default, in the format that the environment names. A record's `fields` go into its JSON."""
    chosen = log_format or os.environ.get(LOG_FORMAT_VARIABLE, "").strip().lower() or LogFormat.TEXT
    handler = _JsonLines() if chosen == LogFormat.JSON else _Lines()
    logger = logging.getLogger("dgrpo")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    if chosen not in list(LogFormat):
        raise InputError(f"{LOG_FORMAT_VARIABLE} is {chosen!r:.80}; it may be {' or '.join(LogFormat)}")
    if chosen == LogFormat.JSON:
        # What libraries warn of would otherwise be plain lines among the objects.
        logging.lastResort = _JsonLines(logging.WARNING)
        logging.getLogger("py.warnings").handlers = [handler]
        logging.captureWarnings(True)


def show_error(cause: object, exit_status: int) -> None:
    """The last line of a command that has failed."""
    if _logs_are_json():
        log.error("%s", cause, extra={"fields": {"event": "error", "exit_status": exit_status}})
    else:
        print(f"error: {printable(str(cause))}", file=sys.stderr)


def _logs_are_json() -> bool:
    return any(isinstance(each, _JsonLines) for each in logging.getLogger("dgrpo").handlers)


class Progress:
    def __init__(self, rounds: int | None, live: bool) -> None:
        self._rounds = rounds
        self._live = live
        self._started = time.monotonic()
        self._round = 0
        self._headline = "starting"
        self._rewards: deque[float] = deque(maxlen=_CURVE_WIDTH)
        self._states: Mapping[str, str] = {}

    def show_states(self, states: Mapping[str, str]) -> None:
        """What each node is doing, by name."""
        self._states = states

    def round(
        self, round_number: int, reward: float | None, length: float | None, more: str = "", **figures: object
    ) -> None:
        """The figures are for a JSON log."""
        self._round = round_number
        self._rewards.append(reward or 0.0)
        count = f"{round_number}" if self._rounds is None else f"{round_number}/{self._rounds}"
        self._headline = f"round {count}  reward {number(reward)}  length {number(length, 1)}  {more}".strip()
        if not self._live:
            fields = {"event": "round", "round": round_number, "reward": reward, "length": length, **figures}
            log.info("%s", self._headline, extra={"fields": fields})

    def __rich__(self) -> Group:
        rewards = list(self._rewards)
        top = max(rewards, default=0.0) or 1.0
        curve = "".join(_BARS[max(0, round(reward / top * (len(_BARS) - 1)))] for reward in rewards)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        rows = Table.grid(padding=(0, 2))
        rows.add_row(f"{minutes}:{seconds:02}", Text(printable(self._headline), style="bold"))
        if self._rounds:
            rows.add_row("", ProgressBar(self._rounds, self._round, width=_CURVE_WIDTH))
        rows.add_row("reward", Text(curve, style="green"))
        for name, state in self._states.items():
            rows.add_row(Text(printable(name)), Text(printable(state), style="dim"))
        return Group(rows)


@contextmanager
def showing_progress(rounds: int | None) -> Iterator[Progress]:
    live = sys.stderr.isatty() and not _logs_are_json()
    progress = Progress(rounds, live)
    if not live:
        yield progress
        return
    # Standard output goes through the view only if it is the same terminal; a pipe gets it untouched.
    console = Console(stderr=True, soft_wrap=True)
    with Live(progress, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()):
        yield progress
