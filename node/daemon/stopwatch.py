"""Puts a round's time, by the clock and in CPU, down to its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dgrpo.node.metrics.measures import Phase, Timing
from dgrpo.node.swarm.identity import PeerId


class Stopwatch:
    """It starts with the first job that has a phase, so start-up is no part of any round."""

    def __init__(self) -> None:
        # The jobs that have been started. The first is the one that runs. None stops the watch.
        self._phases: list[Phase | None] = []
        self._read_at: tuple[float, float] | None = None
        self._timing = _empty()
        self._awaited: Sequence[PeerId] = ()
        self._waited: dict[PeerId, float] = defaultdict(float)

    def wait_for(self, peers: Sequence[PeerId]) -> None:
        """From now on, divide the time in which no job runs among these peers."""
        if peers != self._awaited:
            self._charge()
            self._awaited = peers

    @contextmanager
    def timing(self, phase: Phase | None) -> Iterator[None]:
        """Put the block's time down to a phase, or to `other`."""
        if phase is None:
            yield
            return
        self._read_at = self._read_at or _now()
        with self._during(phase, len(self._phases)):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._during(None, 0):
            yield

    def lap(self) -> Timing:
        """Return the times since the last lap."""
        self._charge()
        lap, self._timing = self._timing, _empty()
        seconds, cpu = ({phase: round(each, 4) for phase, each in own.items()} for own in lap)
        waited, self._waited = self._waited, defaultdict(float)
        return Timing(
            seconds=seconds, cpu_seconds=cpu, waited_for={peer: round(own, 4) for peer, own in waited.items()}
        )

    @contextmanager
    def _during(self, phase: Phase | None, place: int) -> Iterator[None]:
        self._charge()
        self._phases.insert(place, phase)
        try:
            yield
        finally:
            self._charge()
            self._phases.remove(phase)

    def _charge(self) -> None:
        if self._read_at:
            then, self._read_at = self._read_at, _now()
            if phase := self._phases[0] if self._phases else "other":
                for totals, end, start in zip(self._timing, self._read_at, then, strict=True):
                    totals[phase] += end - start
            for peer in () if self._phases else self._awaited:
                self._waited[peer] += (self._read_at[0] - then[0]) / len(self._awaited)


def _now() -> tuple[float, float]:
    return time.monotonic(), time.process_time()


def _empty() -> tuple[dict[Phase, float], dict[Phase, float]]:
    return defaultdict(float), defaultdict(float)
