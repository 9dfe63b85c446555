"""Turns a data file or a hub data set into a task's rows, and gives the digest that members compare."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from dgrpo.node.data.columns import row_error, row_name
from dgrpo.node.data.files import format_suffix
from dgrpo.node.data.hub import HubName, hub_files
from dgrpo.node.data.reader import read_table
from dgrpo.node.data.size_limits import require_within_limits
from dgrpo.node.data.table import Record, Table
from dgrpo.node.data.values import scalar_text
from dgrpo.node.errors import InputError
from dgrpo.node.swarm.task_settings import DEFAULT_TASK, TaskSettings
from dgrpo.node.tasks.cells import CellReader, Cells, cell
from dgrpo.node.tasks.layout import find_layout, possible_columns, require_column
from dgrpo.node.tasks.task import Row
from dgrpo.node.tasks.template import Template
from dgrpo.node.tasks.totals import is_total

log = logging.getLogger(__name__)

Validate = Callable[[Row], None]

COMPLETION = "completion"
# With `task.bad_rows = "auto"`, more bad rows than one in this many mean that a setting is wrong.
BAD_ONE_IN = 20


def read_rows(
    path: Path,
    validate: Validate | None = None,
    settings: TaskSettings = DEFAULT_TASK,
    *,
    from_hub: bool = False,
) -> list[Row]:
    """Return a data file's rows. A ValueError from `validate` is reported with the row's line."""
    maker = _RowMaker(path, validate, settings)
    records = maker.table.records
    allowed = _bad_rows_allowed(len(records), settings, from_hub or format_suffix(path) == ".parquet")
    rows, totals, faults = [], [], []
    for record in records:
        try:
            cells = maker.cells.read(record)
            if settings.skip_totals and is_total(cells):
                totals.append(record.line)
            else:
                rows.append(maker.row(record, cells))
        except ValueError as error:
            faults.append(row_error(path, record.line, error))
            if len(faults) > allowed:
                # Where the first rows are bad, a setting is more likely at fault than they are.
                may_skip = len(rows) >= BAD_ONE_IN and settings.reader_version > 1
                advice = "; to leave such rows out, set task.bad_rows to skip" if may_skip else ""
                raise InputError(f"{faults[0]}{advice}") from None
    if faults:
        log.warning(
            "%d of %d rows cannot be used, and are left out; the first is %s",
            len(faults),
            len(records),
            faults[0],
        )
    if totals:
        found = f"{path}, {row_name(path, totals[0])}, is a spreadsheet's total"
        remedy = "if it is a question, set task.skip_totals to false"
        if not rows:
            raise InputError(f"{found}, and there are no other rows; {remedy}")
        log.warning("%s, so it is left out (%d in all); %s", found, len(totals), remedy)
    return rows


def read_completions(path: Path, validate: Validate | None, settings: TaskSettings) -> list[tuple[Row, str]]:
    """Return each row of a file with the text of its `completion` column. None is left out."""
    maker, pairs = _RowMaker(path, validate, settings, COMPLETION), []
    for record in maker.table.records:
        try:
            completion = scalar_text(COMPLETION, cell(record, COMPLETION))
            pairs.append((maker.row(record, maker.cells.read(record)), completion))
        except ValueError as error:
            raise row_error(path, record.line, error) from None
    return pairs


def hub_rows(
    name: HubName, setting: str, validate: Validate | None = None, settings: TaskSettings = DEFAULT_TASK
) -> list[Row]:
    """Return the rows of a hub data set. `setting` is `task.data` or `task.eval_data`, whichever names it."""
    rows: list[Row] = []
    size = 0
    for file in hub_files(name, setting):
        more = read_rows(file, validate, settings, from_hub=True)
        rows += more
        size += sum(max(len(row.question) + len(row.answer), len(row.columns_json)) for row in more)
        require_within_limits(name, size=size, rows=len(rows))
    return rows


def may_skip_rows(path: Path, count: int, settings: TaskSettings) -> bool:
    """Return whether a bad row in a file of this many would be left out, not refused."""
    return _bad_rows_allowed(count, settings, format_suffix(path) == ".parquet") > 0


def _bad_rows_allowed(count: int, settings: TaskSettings, hard_to_mend: bool) -> int:
    if settings.bad_rows == "skip":
        return count - 1
    return (
        count // BAD_ONE_IN
        if settings.bad_rows == "auto" and hard_to_mend and settings.reader_version > 1
        else 0
    )


class _RowMaker:
    """Reads one file, and makes rows of its records by filling in `task.prompt`."""

    def __init__(self, path: Path, validate: Validate | None, settings: TaskSettings, *also: str) -> None:
        columns = [*possible_columns(settings), *also]
        self.table: Table = read_table(path, columns, whole=settings.reads_columns)
        empty = InputError(f"{path} has no rows; each must have question, answer or the columns named")
        if not self.table.header:
            raise empty
        layout = find_layout(self.table, settings)
        self._template = Template(settings.prompt, layout.question, layout.answer)
        for column in also:
            require_column(self.table, column)
        if not self.table.records:
            raise empty
        self.cells = CellReader(self.table, layout, settings)
        self._validate, self._size = validate, 0

    def row(self, record: Record, cells: Cells) -> Row:
        """Return a validated row, or raise ValueError."""
        path = self.table.path
        # A peer's template could repeat a column a thousand times.
        self._size += self._template.max_length(cells.texts)
        require_within_limits(f"{path}, in task.prompt,", size=self._size)
        question = "\n".join(filter(None, (self._template.fill(cells.texts), cells.unshown_choices)))
        messages = [*cells.messages[:-1], {"role": "user", "content": question}] if cells.messages else None
        if messages:
            question = "\n".join(turn["content"] for turn in messages if turn["role"] == "user")
        place = f"{path.name}, {row_name(path, record.line)}"
        row = Row.of(question, cells.answer, record.columns, messages, place)
        if self._validate:
            self._validate(row)
        return row


def rows_digest(rows: Iterable[Row]) -> str:
    """Return the SHA-256 of each question and answer in order, as UTF-8 after an 8-byte big-endian length.

    A row's columns and messages follow its answer, each after a byte that starts no length.
    """
    digest = hashlib.sha256()
    for row in rows:
        fields = [(b"", row.question), (b"", row.answer), (b"c", row.columns_json), (b"m", row.messages_json)]
        for tag, text in fields:
            if (field := text.encode()) or not tag:
                digest.update(tag + len(field).to_bytes(8, "big") + field)
    return digest.hexdigest()
