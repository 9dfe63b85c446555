"""Writes TensorBoard's event files, in a folder for each split.

TensorBoard's own `EventFileWriter` names a file by the clock, which may go back, and never ends one. Here a
file is named by its first round and has a bounded size, so the last round is quick to find and the oldest
can be deleted. No file is opened twice, since nothing after a torn record can be read.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dgrpo.node.metrics.sinks.scalars import SPLITS, Scalars, Split
from dgrpo.node.store.files import sync

PREFIX = "events.out.tfevents."
FILE_BYTES = 2**19
# Of each split. Past it, the oldest files are deleted.
MAX_BYTES = 64 * 2**20


class EventFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[Split, BinaryIO] = {}
        self.last_rounds = {split: _last_round(folder / split) for split in SPLITS}

    def write(self, scalars: Scalars) -> None:
        split = scalars.split
        file = self._open.get(split) or self._begin_file(split, scalars.round)
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.values.items()]
        _append(file, Event(wall_time=time.time(), step=scalars.round, summary=Summary(value=values)))
        self.last_rounds[split] = scalars.round
        if file.tell() >= FILE_BYTES:
            self._end_file(split)

    def flush(self) -> None:
        for file in self._open.values():
            file.flush()

    def close(self) -> None:
        for split in list(self._open):
            self._end_file(split)

    def _begin_file(self, split: Split, first_round: int) -> BinaryIO:
        folder, kept = self._folder / split, FILE_BYTES
        folder.mkdir(parents=True, exist_ok=True)
        for path in _newest_first(folder):
            kept += path.stat().st_size
            if kept > MAX_BYTES:
                path.unlink()
        # Any file of this name has no whole round in it.
        file = self._open[split] = (folder / f"{PREFIX}{first_round:010d}").open("wb")
        _append(file, Event(wall_time=time.time(), file_version="brain.Event:2"))
        return file

    def _end_file(self, split: Split) -> None:
        with self._open.pop(split) as file:
            file.flush()
            # A power cut may then tear only the last file, whose rounds the ledger gives again.
            sync(Path(file.name))


@contextmanager
def open_event_files(folder: Path) -> Iterator[EventFiles]:
    with closing(EventFiles(folder)) as files:
        yield files


def _append(file: BinaryIO, event: Event) -> None:
    RecordWriter(file).write(event.SerializeToString())


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(PREFIX + "[0-9]" * 10), reverse=True)


def _last_round(folder: Path) -> int:
    for path in _newest_first(folder):
        events = LegacyEventFileLoader(str(path)).Load()
        if rounds := [each.step for each in events if each.HasField("summary")]:
            return int(rounds[-1])
    return -1
