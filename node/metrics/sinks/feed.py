"""Writes to a sink on a thread of its own, so that one which is slow or failing never holds up training."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from dgrpo.node.errors import first_line
from dgrpo.node.metrics.sinks.scalars import Scalars, Split

log = logging.getLogger(__name__)

# Past this many rounds that wait to be written, the oldest are dropped.
MOST_WAITING = 20_000
# The pause after a failure. It doubles while the sink goes on failing.
RETRY_SECONDS, LONGEST_PAUSE = 10.0, 3600.0
CLOSING_SECONDS = 30.0


class Sink(Protocol):
    @property
    def last_rounds(self) -> Mapping[Split, int]:
        """The last round that it holds of each split, from earlier runs too, or -1."""

    def write(self, scalars: Scalars) -> None: ...

    def flush(self) -> None:
        """Make what has been written outlast this process."""


class Feed:
    """It writes only the rounds that the sink lacks, so it may be given any round again."""

    def __init__(self, name: str, open_sink: Callable[[], AbstractContextManager[Sink]]) -> None:
        self._name = name
        self._open_sink = open_sink
        self._waiting: deque[Scalars] = deque(maxlen=MOST_WAITING)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def add(self, scalars: Scalars) -> None:
        with self._changed:
            self._waiting.append(scalars)
            self._changed.notify()

    def close(self) -> None:
        """Wait a while for the rest to be written."""
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning("%s has not taken the last figures in %.0f s", self._name, CLOSING_SECONDS)

    def _run(self) -> None:
        pause = RETRY_SECONDS
        while True:
            is_last_try = self._closing.is_set()
            try:
                with self._open_sink() as sink:
                    return self._drain_into(sink)
            except Exception as error:
                pause = min(2 * pause, LONGEST_PAUSE) if self._is_failing else RETRY_SECONDS
                if not self._is_failing:
                    log.warning("cannot write to %s (%s); training goes on", self._name, first_line(error))
                self._is_failing = True
            if is_last_try:
                return None
            self._closing.wait(pause)

    def _drain_into(self, sink: Sink) -> None:
        while scalars := self._next():
            if scalars.round > sink.last_rounds[scalars.split]:
                sink.write(scalars)
                self._is_failing = False
            with self._changed:
                # Only now, so that a failed write is tried again. A full queue may have dropped it already.
                if self._waiting[0] is scalars:
                    self._waiting.popleft()
            if not self._waiting:
                sink.flush()

    def _next(self) -> Scalars | None:
        """Wait for the oldest scalars that are not written. Return None once there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing.is_set())
            return self._waiting[0] if self._waiting else None
