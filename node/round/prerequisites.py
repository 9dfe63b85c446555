"""Finds all that a machine lacks to take part in a founded swarm, with remedies that its member can apply.

Loading stops at the first fault, and advises as if the rules could still be changed. These checks do neither.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from dgrpo.node import entry_points
from dgrpo.node.config.local import FILE_LABEL, FOLDER_LABEL, Local, plugins_of
from dgrpo.node.errors import InputError
from dgrpo.node.judging.loading import require_general_judge
from dgrpo.node.policy.model.fitting import with_template
from dgrpo.node.policy.model.loading import read_model
from dgrpo.node.policy.model.source import EMBEDDED, local_folder, model_digests, require_hub_name
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST, HELD_OUT_DIGEST, Genesis
from dgrpo.node.round.code_versions import function_key, plugin_key
from dgrpo.node.tasks.function_task import build_task
from dgrpo.node.tasks.reward_files import RewardFile, file_digest, offered_functions
from dgrpo.node.tasks.rows import Validate, may_skip_rows, read_rows, rows_digest

_REWARD_COPY = "get the founder's copy with any modules beside it, read it, and name it with --reward"


@dataclass(frozen=True)
class Fault:
    """Something that is missing or wrong, under the name of `doctor`'s check for it."""

    check: str
    detail: str
    remedy: str
    # Otherwise the node can run all the same.
    is_fatal: bool = True

    def __str__(self) -> str:
        return f"{self.detail}; {self.remedy}"


def require_prerequisites(genesis: Genesis, local: Local) -> None:
    """Raise an InputError that names every fault that keeps this machine out of the swarm."""
    found = [*task_faults(genesis, local), *model_faults(genesis, local), *judge_faults(genesis, local)]
    faults = [each for each in found if each.is_fatal]
    if len(faults) > 1:
        listed = " ".join(f"({number}) {each}." for number, each in enumerate(faults, start=1))
        raise InputError(f"{len(faults)} things are missing or wrong: {listed}")
    if faults:
        raise InputError(str(faults[0]))


def task_faults(genesis: Genesis, local: Local) -> Iterator[Fault]:
    """Yield the faults of the plug-ins, reward files and data files."""
    code = [*_plugin_faults(genesis, local), *_reward_faults(genesis, local.rewards)]
    yield from code
    validate = None if code else build_task(genesis.manifest.task, local.rewards).validate
    yield from _data_faults(genesis, local.data, validate)
    digest = None
    if local.eval_data and genesis.manifest.task.eval_data:
        try:
            digest = _rows_digest(genesis, local.eval_data, validate)
        except InputError as error:
            remedy = _copy_remedy(genesis.manifest.task.eval_data, "--eval-data")
            yield Fault("held-out", _cause(error), remedy)
    yield from held_out_faults(genesis, local, digest)


def held_out_faults(genesis: Genesis, local: Local, digest: str | None) -> Iterator[Fault]:
    """Yield a fault if this node would not measure on the swarm's held-out rows. `digest` is of its own."""
    named = genesis.manifest.task.eval_data
    remedy = _copy_remedy(named, "--eval-data")
    if local.eval_data and not named:
        detail = "this swarm has no file of held-out rows, so yours is not read"
    elif named.startswith(FILE_LABEL) and not local.eval_data:
        detail = f"the held-out rows are in {_shown(named)}, and without them this node measures nothing"
        remedy = "get a copy and name it with --eval-data"
    elif digest and genesis.digests.get(HELD_OUT_DIGEST, digest) != digest:
        detail = "your held-out rows differ from the swarm's, so this node's figures will too"
    else:
        return
    yield Fault("held-out", detail, remedy, is_fatal=False)


def model_faults(genesis: Genesis, local: Local) -> Iterator[Fault]:
    """Yield a fault if the swarm's model is a folder that is not here, or `--model` names another model."""
    manifest = genesis.manifest
    named, is_own_choice = manifest.model.name, manifest.heterogeneous
    if local.model is None:
        if named.startswith(FOLDER_LABEL):
            remedy = "get a copy and name it with --model" + (", or name a model of your own" * is_own_choice)
            yield Fault("model", f"this swarm trains the model folder {_shown(named)}", remedy)
        return
    remedy = "name a model's folder with --model" if is_own_choice else _copy_remedy(named, "--model")
    try:
        folder = EMBEDDED.get(local.model) or _existing_folder(local.model)
        if is_own_choice or folder is None:
            return
        # In their stored type the weights are only mapped, so this takes little memory.
        model = with_template(read_model(folder, torch.device("cpu"), "auto"), manifest)
    except InputError as error:
        yield Fault("model", _cause(error), remedy)
        return
    own = model_digests(folder, model)
    if differing := [part for part in own if genesis.digests.get(part) != own[part]]:
        verb = "differs" if len(differing) == 1 else "differ"
        yield Fault("model", f"your {' and '.join(differing)} {verb} from the swarm's", remedy)


def judge_faults(genesis: Genesis, local: Local) -> Iterator[Fault]:
    """Yield a fault if the swarm has a judge, and this machine has no model or endpoint for it."""
    manifest, own = genesis.manifest, local.judge
    if ("defense", "judge") not in plugins_of(manifest, local) or own.url:
        return
    try:
        if manifest.task.reward_functions and (local.model or manifest.model.name) not in EMBEDDED:
            require_general_judge(manifest.judge, own)
        if own.model:
            _existing_folder(own.model)
        else:
            require_hub_name(manifest.judge.model)
    except InputError as error:
        remedy = "name the founder's judge with --judge model=PATH, or an endpoint with --judge url=URL"
        yield Fault("judge", f"the swarm needs a judge, and {_cause(error)}", remedy)


def thread_faults(genesis: Genesis, local: Local) -> Iterator[Fault]:
    """Yield a fault if `--threads` may make this node round otherwise than the founder."""
    founders = genesis.trial.threads if genesis.trial and not genesis.manifest.slack else 0
    if founders and local.threads not in (None, founders):
        detail = f"native arithmetic may round differently on {local.threads} threads than on the founder's"
        yield Fault("threads", detail, f"use --threads {founders}", is_fatal=False)


def _plugin_faults(genesis: Genesis, local: Local) -> Iterator[Fault]:
    for kind, name in plugins_of(genesis.manifest, local):
        package = genesis.digests.get(plugin_key(kind, name))
        remedy = (
            f"get the package {package!r:.100} from the founder, and install it if you trust it"
            if package
            else "ask the founder which package has that plug-in, and install it if you trust it"
        )
        if kind == "defense" and genesis.manifest.heterogeneous:
            remedy += ", or choose your own with --defense"
        if name not in entry_points.installed(kind):
            yield Fault("plug-ins", entry_points.not_installed(kind, name), remedy)
            continue
        try:
            entry_points.load(kind, name)
        except InputError as error:
            yield Fault("plug-ins", _cause(error), remedy if package else str(error).rpartition("; ")[2])
            continue
        if package and (own := entry_points.version(kind, name)) not in (None, package):
            detail = f"this swarm's {kind} {name!r} is from {package!r:.100}, and yours from {own!r}"
            yield Fault("plug-ins", detail, remedy)


def _reward_faults(genesis: Genesis, files: Sequence[RewardFile]) -> Iterator[Fault]:
    # The digest of the founder's file, by function.
    wanted = {
        name: genesis.digests.get(function_key(name)) for name in genesis.manifest.task.reward_functions
    }
    if files and not wanted:
        yield Fault("functions", "this swarm uses no reward function", "leave out --reward")
        return
    found: dict[str, Path] = {}
    unusable = 0
    for file in files:
        digest, hidden = None, []
        try:
            digest = file_digest(file.path)
            held = [name for name in wanted if wanted[name] == digest]
            offered = [name for name in offered_functions(file) if name in wanted]
            hidden = [name for name in held if name not in offered and not _is_named(name, files)]
        except InputError as error:
            unusable += 1
            yield Fault("functions", _cause(error), _unusable_remedy(file, digest, wanted, error))
            continue
        if hidden or set(file.names) - wanted.keys():
            detail = f"this swarm scores with {', '.join(wanted)}, which is not what --reward {file} names"
            offered += hidden
            yield Fault("functions", detail, _naming(file, offered) if offered else _REWARD_COPY)
        elif not offered:
            detail = f"this swarm scores with {', '.join(wanted)}, and {file.path} has no such function"
            yield Fault("functions", detail, "leave out that --reward")
        for name in offered:
            if found.setdefault(name, file.path) != file.path:
                detail = f"{found[name]} and {file.path} both have a function {name}"
                yield Fault("functions", detail, "say which to take from each, as --reward FILE:NAME,...")
        if changed := [name for name in offered if wanted[name] not in (None, digest)]:
            detail = (
                f"{file.path}, with the reward function {changed[0]}, differs from the swarm's, "
                "or a module that it imports from beside it differs or is missing"
            )
            yield Fault("functions", detail, _REWARD_COPY)
    lacking = [name for name in wanted if name not in found]
    # A file that could not be used may stand for one of the founder's.
    if len({wanted[name] for name in lacking}) > unusable:
        for digest in dict.fromkeys(wanted[name] for name in lacking):
            names = [name for name in lacking if wanted[name] == digest]
            detail = f"this swarm scores with {' and '.join(map(repr, names))}, which no --reward file has"
            yield Fault("functions", detail, f"{_REWARD_COPY} FILE:{','.join(names)}")


def _is_named(name: str, files: Sequence[RewardFile]) -> bool:
    return any(name in file.names for file in files)


def _naming(file: RewardFile, names: Sequence[str]) -> str:
    return f"name it as --reward {RewardFile(file.path, tuple(names))}"


def _unusable_remedy(
    file: RewardFile, digest: str | None, wanted: dict[str, str | None], error: InputError
) -> str:
    held = [name for name in wanted if digest and wanted[name] == digest]
    if not held:
        return _REWARD_COPY
    if isinstance(missing := error.__cause__, ModuleNotFoundError):
        return f"the file is the founder's, so install the package that has the module {missing.name}"
    if error.__cause__:
        return "the file is the founder's, so ask the founder for the files or packages that it uses"
    return _naming(file, held)


def _data_faults(genesis: Genesis, path: Path | None, validate: Validate | None) -> Iterator[Fault]:
    named = genesis.manifest.task.data
    if path is None:
        if named.startswith(FILE_LABEL):
            detail = f"this swarm trains on the file {_shown(named)}"
            yield Fault("data", detail, "get a copy and name it with --data")
        return
    try:
        if _rows_digest(genesis, path, validate) not in (None, genesis.digests.get(DATA_DIGEST)):
            yield Fault("data", "your data set differs from the swarm's", _copy_remedy(named, "--data"))
    except InputError as error:
        yield Fault("data", _cause(error), _copy_remedy(named, "--data"))


def _rows_digest(genesis: Genesis, path: Path, validate: Validate | None) -> str | None:
    """Return the digest of a file's rows, or None if that depends on which of them the task accepts."""
    settings = genesis.manifest.task
    rows = read_rows(path, validate, settings)
    return None if validate is None and may_skip_rows(path, len(rows), settings) else rows_digest(rows)


def _existing_folder(name: str) -> Path | None:
    """Return the folder that the user's own name stands for, or None for a name on the hub."""
    with suppress(InputError):
        return local_folder(name)
    raise InputError(f"there is no folder {name}")


def _copy_remedy(named: str, flag: str) -> str:
    """Return the remedy for a bad copy of what the manifest has as `named`."""
    if named.startswith((FILE_LABEL, FOLDER_LABEL)):
        return f"get the founder's copy of {_shown(named)}, unchanged, and name it with {flag}"
    return f"leave out {flag}, since this swarm needs no copy" + (f" of {named!r:.100}" if named else "")


def _shown(label: str) -> str:
    return f"{label.partition(':')[2]!r:.100}"


def _cause(error: InputError) -> str:
    """Return an error's message without its advice, which is for whoever may change the file or the rules."""
    return str(error).partition("; ")[0]
