"""What the commands share that read the weights in a home, which may be damaged, a copy or a stranger's."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dgrpo.node.cli import options
from dgrpo.node.config.local import FILE_LABEL, FOLDER_LABEL, Local, existing_file
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.data.hub import hub_name
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.source import local_folder
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.recovery import signs_of_swarm
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)

BaseModelCopy = Annotated[str | None, Option(metavar="PATH", help="This machine's copy of the base model.")]
LostSwarmFile = Annotated[
    Path | None,
    Option("--swarm", metavar="FILE", help="The manifest, for a home that has lost its founding record."),
]
LostPreset = Annotated[str | None, Option("--preset", metavar="NAME", help="The same, as a preset.")]


def used_home(folder: Path) -> Home:
    """Return the home in a folder, or raise InputError if nothing there is of a swarm."""
    home = Home(user_path(folder).absolute())
    if not is_used(home):
        raise InputError(f"no node has run in {home.folder}; name a node's folder with --home")
    return home


def is_used(home: Home) -> bool:
    return home.ledger_file.is_file() or bool(signs_of_swarm(home))


def remembered_if_readable(home: Home) -> Remembered:
    """Return the home's local settings, or with a warning the defaults, since no weights depend on them."""
    try:
        return home.remembered()
    except InputError:
        log.warning("cannot read %s; going on without the settings that it held", home.local_file)
        return Remembered()


def local_from_flags(
    device: str, threads: int | None, data: str | Path | None, judge: list[str] | None
) -> Local:
    copy = existing_file(data, "--data") if data else None
    return Local(device=device, threads=threads, data=copy, judge=options.local_judge(judge))


def local_from_home(remembered: Remembered, given: Local, model: str | None = None) -> Local:
    """Return the settings that the home remembers, overridden by those given as flags."""
    local = given.with_remembered(remembered)
    # A home that was copied here remembers files that this machine lacks.
    data, eval_data = (path if path and path.exists() else None for path in (local.data, local.eval_data))
    is_gone = local.model and Path(local.model).is_absolute() and not Path(local.model).exists()
    return replace(
        local,
        data=given.data or data,
        eval_data=eval_data,
        model=str(local_folder(model) or model) if model else None if is_gone else local.model,
        # The home may be a stranger's, who must not choose where this machine sends its API key.
        judge=local.judge.model_copy(update={"url": given.judge.url}),
    )


def stated_rules(swarm_file: Path | None, preset: str | None, local: Local) -> tuple[Manifest | None, Local]:
    """Return the manifest that `--swarm` or `--preset` gives, published, and `local` with its paths."""
    if not (swarm_file or preset):
        return None, local
    named = {"model.name": local.model} if local.model else {}
    manifest = resolve_manifest(swarm_file, preset, named, rewards=local.rewards)
    # Unlike `published`, this takes data files that are gone.
    labels = {}
    files: dict[str, Any] = {}
    for name, source in {"data": manifest.task.data, "eval_data": manifest.task.eval_data}.items():
        if source and not hub_name(source):
            labels[f"task.{name}"], path = FILE_LABEL + Path(source).name, user_path(source).absolute()
            files[name] = getattr(local, name) or (path if path.is_file() else None)
    if folder := local_folder(manifest.model.name):
        labels["model.name"], local = FOLDER_LABEL + folder.name, replace(local, model=str(folder))
    return manifest.changed(labels), replace(local, **files)
