"""Logs and progress, on standard error: a live view on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

log = logging.getLogger(__name__)

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 60


def printable(text: str) -> str:
    """One line, with no terminal escapes: parts of it may be a peer's or a file's."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since the live view replaces it to keep lines above itself.
        print(f"{time.strftime('%H:%M:%S')} {level}{printable(record.getMessage())}", file=sys.stderr)


def show_logs() -> None:
    logger = logging.getLogger("dgrpo")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)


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

    def round(self, round_number: int, reward: float | None, length: float | None, more: str = "") -> None:
        self._round = round_number
        self._rewards.append(reward or 0.0)
        count = f"{round_number}" if self._rounds is None else f"{round_number}/{self._rounds}"
        self._headline = f"round {count}  reward {number(reward)}  length {number(length, 1)}  {more}".strip()
        if not self._live:
            log.info("%s", self._headline)

    def __rich__(self) -> Group:
        rewards = list(self._rewards)
        top = max(rewards, default=0.0) or 1.0
        curve = "".join(_BARS[max(0, round(reward / top * (len(_BARS) - 1)))] for reward in rewards)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        rows = Table.grid(padding=(0, 2))
        rows.add_row(f"{minutes}:{seconds:02}", Text(self._headline, style="bold"))
        if self._rounds:
            rows.add_row("", ProgressBar(self._rounds, self._round, width=_CURVE_WIDTH))
        rows.add_row("reward", Text(curve, style="green"))
        for name, state in self._states.items():
            rows.add_row(name, Text(printable(state), style="dim"))
        return Group(rows)


@contextmanager
def showing_progress(rounds: int | None) -> Iterator[Progress]:
    progress = Progress(rounds, live=sys.stderr.isatty())
    if not sys.stderr.isatty():
        yield progress
        return
    # Standard output goes through the view only if it is the same terminal; a pipe gets it untouched.
    console = Console(stderr=True, soft_wrap=True)
    with Live(progress, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()):
        yield progress
