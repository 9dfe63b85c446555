"""Chooses the rows that a swarm trains on and the rows that it is measured on."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dgrpo.node.data.hub import HubName, hub_name
from dgrpo.node.errors import InputError
from dgrpo.node.swarm.task_settings import DEFAULT_TASK, TaskSettings
from dgrpo.node.tasks.custom import Custom
from dgrpo.node.tasks.function_task import FunctionTask
from dgrpo.node.tasks.rows import hub_rows, read_rows, rows_digest
from dgrpo.node.tasks.task import Row, Task

log = logging.getLogger(__name__)

# At most one row in this many is set aside.
SET_ASIDE_ONE_IN = 5


@dataclass(frozen=True)
class Dataset:
    """The rows that a swarm trains on, and those that it is measured on."""

    training: Sequence[Row]
    held_out: Sequence[Row]
    # The digest of all rows before any is set aside, so the task's own rows and a file of them agree.
    digest: str
    # The same for the rows of `eval_data`, if it is given.
    eval_digest: str | None = None


def dataset_for(task: Task, settings: TaskSettings, data: Path | None, eval_data: Path | None) -> Dataset:
    """Return the dataset that a published manifest's `settings` name. The paths are this machine's copies."""
    dataset = load_dataset(
        task,
        data=data or hub_name(settings.data),
        # Rows are set aside by the manifest's rule alone, or members would train on different ones.
        eval_data=(eval_data or hub_name(settings.eval_data)) if settings.eval_data else None,
        eval_size=settings.eval_size,
        set_aside=bool(settings.data) and not settings.eval_data,
        settings=settings,
    )
    if isinstance(base := task.base if isinstance(task, FunctionTask) else task, Custom):
        return replace(dataset, training=base.take_examples(dataset.training))
    return dataset


def load_dataset(
    task: Task,
    *,
    data: Path | HubName | None,
    eval_data: Path | HubName | None,
    eval_size: int,
    set_aside: bool,
    settings: TaskSettings = DEFAULT_TASK,
) -> Dataset:
    """Load the rows of `data`, or else the task's own, and up to `eval_size` held-out rows.

    The held-out rows are those of `eval_data` if it is given, or else are taken from the training rows if
    `set_aside` is on. Failing both, they are the task's own if there is no `data`, and otherwise there are
    none, as for a joiner without the founder's `eval_data`.
    """

    def rows_in(place: Path | HubName, setting: str) -> list[Row]:
        if isinstance(place, HubName):
            return hub_rows(place, setting, task.validate, settings)
        return read_rows(place, task.validate, settings)

    source = task.training_rows() if data is None else rows_in(data, "task.data")
    training = source
    held_out: Sequence[Row] = []
    eval_digest = None
    if eval_data is not None:
        held_out = rows_in(eval_data, "task.eval_data")
        eval_digest = rows_digest(held_out)
        held_out = (_unseen(held_out, source) if settings.eval_skips_seen else held_out)[:eval_size]
    elif set_aside:
        training, held_out = _split(source, eval_size)
        if not held_out:
            raise InputError(
                f"{data or 'the task'} has too few different questions to set any aside for evaluation "
                f"(at most 1 row in {SET_ASIDE_ONE_IN} is taken, and it has {len(source)}); "
                "add rows, or name held-out rows with --set task.eval_data=FILE"
            )
    elif data is None:
        held_out = task.held_out_rows()[:eval_size]
    return Dataset(training, held_out, rows_digest(source), eval_digest)


def _unseen(held_out: Sequence[Row], training: Sequence[Row]) -> Sequence[Row]:
    """Return the held-out rows whose questions are not trained on.

    If all of them are, they stay: whoever names the training rows means to measure on those.
    """
    trained_on = {row.question for row in training}
    unseen = [row for row in held_out if row.question not in trained_on]
    if not unseen:
        log.warning("every row of task.eval_data is trained on, so the held-out reward is a training reward")
    elif seen := len(held_out) - len(unseen):
        log.info("%d rows of task.eval_data are also trained on, so they are not measured", seen)
    return unseen or held_out


def _split(rows: Sequence[Row], eval_size: int) -> tuple[list[Row], list[Row]]:
    """Hold out the questions with the lowest hashes, which is a fair sample even of a sorted file.

    A repeated question leaves training with all its rows, and is held out once.
    """
    copies = Counter(row.question for row in rows)
    spare = len(rows) // SET_ASIDE_ONE_IN
    held_out: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: hashlib.sha256(row.question.encode()).digest()):
        if len(held_out) < eval_size and row.question not in held_out and copies[row.question] <= spare:
            held_out[row.question] = row
            spare -= copies[row.question]
    return [row for row in rows if row.question not in held_out], list(held_out.values())
