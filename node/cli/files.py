"""`init` and `score`: the commands that work on a file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgrpo.node import plugins
from dgrpo.node.cli.options import Assignments, Preset, flag_settings
from dgrpo.node.errors import InputError
from dgrpo.node.store.manifest_file import resolve_manifest, write_manifest
from dgrpo.node.tasks.rows import read_records
from dgrpo.node.tasks.task import Row, Task


def init(
    file: Annotated[Path, Argument(help="The file to write.")],
    preset: Preset = None,
    assignments: Assignments = None,
) -> None:
    """Write a commented manifest, to edit and give to --swarm."""
    manifest = resolve_manifest(None, preset, flag_settings(assignments))
    if file.exists():
        raise InputError(f"{file} exists; remove it or choose another name")
    if not file.parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}")
    write_manifest(file, manifest)
    print(f"Wrote {file}. Found its swarm with: dgrpo-node start --swarm {file}")


def score(
    file: Annotated[Path, Argument(help="JSONL rows of question, answer and completion.")],
    task_name: Annotated[str, Option("--task", metavar="NAME", help="The task whose reward to use.")],
    assignments: Assignments = None,
) -> None:
    """Print each row's reward, one a line."""
    manifest = resolve_manifest(None, None, flag_settings(assignments) | {"task.name": task_name})
    task: Task = plugins.load("task", task_name)(manifest.task)
    cases = []
    for line, record in read_records(file, ("question", "answer", "completion")):
        row = Row(record["question"], record["answer"])
        try:
            task.validate(row)
        except ValueError as error:
            raise InputError(f"{file}, line {line}: {error}") from None
        cases.append((row, record["completion"]))
    for row, completion in cases:
        print(f"{task.reward(row, completion):g}")
