"""Writes what an inviter sends a friend: the files to copy, what to install, and the command that joins."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import packages_distributions, requires, version
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from dgrpo.node import entry_points
from dgrpo.node.cli.join_files import Copy, JoinFolder
from dgrpo.node.cli.stored_home import remembered_if_readable
from dgrpo.node.config.local import FILE_LABEL, FOLDER_LABEL, Local, plugins_of
from dgrpo.node.errors import InputError
from dgrpo.node.escaping import escaped
from dgrpo.node.judging.api_key import KEY_VARIABLE
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.round.code_versions import function_key, plugin_key
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.store.recovery import surviving_genesis
from dgrpo.node.tasks.reward_files import RewardFile, file_digest, libraries_of, reward_files, sources_of


@dataclass(frozen=True)
class JoinLine:
    """All that a joiner needs beside an invite. It holds none of the inviter's paths."""

    flags: Sequence[str] = ()
    files: Sequence[Copy] = ()
    notes: Sequence[str] = ()

    def command(self, invite: str) -> str:
        return shlex.join(["dgrpo-node", "start", "--join", invite, *self.flags])

    def lines(self, invite: str) -> list[str]:
        """Return the message for a friend, which ends with the command."""
        lines = ["Copy these into one folder, and run the last line there:"] if self.files else []
        for each in self.files:
            saved = f", saved as {each.save_as}" if each.save_as != each.name else ""
            lines.append(f"  {each.name}{saved}: {each.holds}")
        return [*map(escaped, [*lines, *self.notes]), self.command(invite)]


def join_line_of(home: Home) -> JoinLine:
    """Return the join line of the swarm in this home. No reward file or plug-in is run for it."""
    if (genesis := surviving_genesis(home)) is None:
        return JoinLine(
            notes=["This home has lost its founding record. `doctor --join` names what to bring."]
        )
    return join_line(genesis, remembered_if_readable(home))


def join_line(genesis: Genesis, own: Remembered) -> JoinLine:
    """Return the join line, with the names of the inviter's `own` copies, which are the ones it can send."""
    manifest, folder = genesis.manifest, JoinFolder()
    flags, notes = list[str](), list[str]()
    for flag, named, path, holds in (
        ("--data", manifest.task.data, own.data, "the rows to train on"),
        ("--eval-data", manifest.task.eval_data, own.eval_data, "the held-out rows"),
    ):
        if named.startswith(FILE_LABEL):
            flags += [flag, folder.add(path, path.name if path else named.removeprefix(FILE_LABEL), holds)]

    rewards = reward_files(own.rewards)
    for file in rewards:
        flags += ["--reward", _add_reward(folder, file, genesis)]
    if manifest.task.reward_functions and not rewards:
        holds = f"the founder's file with {', '.join(manifest.task.reward_functions)}"
        flags += ["--reward", folder.add(None, "reward.py", holds)]
    if manifest.task.reward_functions:
        notes.append("Read each Python file first, since it will run on your machine.")
    if packages := list(dict.fromkeys([*_plugin_packages(genesis), *_imported_packages(rewards)])):
        notes.append(f"Install these beside dgrpo, if you trust them: {', '.join(packages)}.")

    if manifest.model.name.startswith(FOLDER_LABEL):
        # In a heterogeneous swarm, the inviter's model need not be the one that the label names.
        path = Path(own.model) if own.model and not manifest.heterogeneous else None
        name = path.name if path else manifest.model.name.removeprefix(FOLDER_LABEL)
        flags += ["--model", _as_folder(folder.add(path, name, "the model's folder"))]
    # Another package's defense may ask the judge too.
    if any(name == "judge" or plugin_key("defense", name) in genesis.digests for name in manifest.defenses):
        flags += _judge_flags(folder, own.judge)
        if own.judge.url:
            notes.append(
                "The judge is an OpenAI-compatible endpoint. Change its URL if you cannot reach that one, "
                f"and put any key in {KEY_VARIABLE}."
            )
    if genesis.trial and genesis.trial.threads and not manifest.slack:
        flags += ["--threads", str(genesis.trial.threads)]
        notes.append(
            "The arithmetic is native, so you need the founder's kind of processor, device and torch."
        )
    if manifest.admission == "allowlist":
        notes.append("Only keys on the swarm's allowlist may join, so add the --home that holds yours.")
    return JoinLine(flags, folder.copies, notes)


def _add_reward(folder: JoinFolder, file: RewardFile, genesis: Genesis) -> str:
    """Add a reward file with the modules that it imports from beside it, and return its `--reward` value."""
    try:
        digest, beside = file_digest(file.path), list(sources_of(file.path))[1:]
    except InputError:
        # The inviter's copy has gone since its node started, and the line holds for the founder's.
        digest, beside = "", []
    functions = genesis.manifest.task.reward_functions
    held = file.names or [name for name in functions if genesis.digests.get(function_key(name)) == digest]
    holds = f"the reward function {' and '.join(held)}" if held else "a reward file"
    tops = [file.path.parent / each.relative_to(file.path.parent).parts[0] for each in beside]
    modules = {
        top: f"a {'folder' if top.is_dir() else 'module'} that {', '.join(held) or file.path.name} imports"
        for top in tops
    }
    path = folder.add_with_modules(file.path, holds, modules)
    return f"{path}:{','.join(file.names)}" if file.names else path


def _plugin_packages(genesis: Genesis) -> Iterator[str]:
    for kind, name in plugins_of(genesis.manifest, Local()):
        if package := genesis.digests.get(plugin_key(kind, name)):
            yield package
        # The founding record lacks a heterogeneous swarm's defenses, and an earlier release's plug-ins.
        elif name not in entry_points.installed(kind):
            yield f"the founder's package with the {kind} {name}"
        elif package := entry_points.version(kind, name):
            yield package


def _imported_packages(files: Sequence[RewardFile]) -> Iterator[str]:
    """Yield the installed packages that the reward files import, apart from dgrpo's own requirements."""
    modules = set[str]()
    for file in files:
        with suppress(InputError):
            modules |= libraries_of(file.path)
    if not modules:
        return
    required = {_canonical(each) for each in requires("dgrpo") or () if "extra ==" not in each}
    providers = packages_distributions()
    for package in sorted({package for module in modules for package in providers.get(module, ())}):
        if _canonical(package) not in required:
            yield f"{package} {version(package)}"


def _canonical(requirement: str) -> str:
    """Return the package's name in a requirement, spelled as indexes compare it."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _judge_flags(folder: JoinFolder, judge: LocalJudge) -> list[str]:
    flags = []
    if judge.url:
        # A password or a query may be the inviter's secret.
        url = urlsplit(judge.url)
        flags += ["--judge", escaped(f"url={url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}")]
    if judge.model:
        path, name = PurePath(judge.model), escaped(judge.model)
        if path.is_absolute() and judge.url:
            name = escaped(path.name)
        elif path.is_absolute():
            name = _as_folder(folder.add(Path(path), path.name, "the judge's model folder"))
        flags += ["--judge", f"model={name}"]
    return flags


def _as_folder(path: str) -> str:
    """Return a folder's path so that it is not taken for a model that is embedded or on the hub."""
    return f"./{path.removeprefix('./')}"
