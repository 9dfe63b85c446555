"""Reads JSONL data files, and gives the digest by which members compare their rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from dgrpo.node.errors import InputError
from dgrpo.node.tasks.task import Row

MAX_LINE_BYTES = 16 * 2**20


def read_records(path: Path, fields: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and named fields. Other fields and blank lines are skipped."""
    records = []
    try:
        # Bytes split only at line feeds, where str.splitlines would also split at U+2028 inside a string.
        with path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), start=1):
                try:
                    if text := _decoded(line):
                        records.append((number, _record(text, fields)))
                except ValueError as error:
                    raise _bad_line(path, number, error) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not records:
        raise InputError(f"{path} has no rows; each line must be a JSON object with {', '.join(fields)}")
    return records


def read_rows(path: Path, validate: Callable[[Row], None] | None = None) -> list[Row]:
    """The file's problems. A ValueError from `validate` is reported with the row's line."""
    rows = []
    for number, record in read_records(path, ("question", "answer")):
        row = Row(**record)
        try:
            if not row.question.strip():
                raise ValueError("the question is empty")
            if validate:
                validate(row)
        except ValueError as error:
            raise _bad_line(path, number, error) from None
        rows.append(row)
    return rows


def rows_digest(rows: Iterable[Row]) -> str:
    """SHA-256 of each question and answer in order, as UTF-8 after its length in 8 big-endian bytes."""
    digest = hashlib.sha256()
    for row in rows:
        for field in (row.question.encode(), row.answer.encode()):
            digest.update(len(field).to_bytes(8, "big"))
            digest.update(field)
    return digest.hexdigest()


def _bad_line(path: Path, number: int, cause: ValueError) -> InputError:
    return InputError(f"{path}, line {number}: {cause}")


def _decoded(line: bytes) -> str:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"longer than the limit of {MAX_LINE_BYTES // 2**20} MiB a line")
    try:
        return line.decode("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None


def _record(text: str, fields: Sequence[str]) -> dict[str, str]:
    try:
        # Numbers keep their spelling, so none is rounded and `"answer": 18` is the row `"answer": "18"`.
        row = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"bad JSON at column {error.colno} ({error.msg.removesuffix(' at')}); "
            "each line must hold one whole object"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; each line must hold one whole object")
    return {name: _field(row, name) for name in fields}


def _field(row: dict[str, object], name: str) -> str:
    if name not in row:
        raise ValueError(f"no {name!r} field; the row has {list(row)!r:.120}")
    value = row[name]
    if not isinstance(value, str):
        raise ValueError(f"{name!r} must be text or a number, not {json.dumps(value):.40}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name!r} holds the lone surrogate {value[error.start]!a}") from None
    return value
