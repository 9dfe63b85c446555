"""A run's local settings: those that belong to one machine, and so stay out of the swarm id."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from dgrpo.node import entry_points
from dgrpo.node.config.named_rewards import recalled
from dgrpo.node.data.hub import HUB_LABEL, HUB_NAME, at_commit, hub_name
from dgrpo.node.data.reader import FILE_SUFFIXES
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.settings import Engine, Memory
from dgrpo.node.policy.model.source import EMBEDDED, local_folder
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.store.home import Remembered
from dgrpo.node.store.local import LocalJudge, Precision
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.task_settings import AUTO, CUSTOM, DEFAULT_TASK, TaskSettings
from dgrpo.node.tasks.reward_files import RewardFile

ABSENT_FILES_REMEDY = "copy each there, or run this in the folder that has them"
# In a published manifest these stand where the founder had paths. What follows them is only a hint.
FILE_LABEL = "file:"
FOLDER_LABEL = "folder:"


@dataclass(frozen=True)
class Local:
    """This machine's settings for one run. Peers never see them."""

    data: Path | None = None
    eval_data: Path | None = None
    # The files that hold `task.reward_functions`.
    rewards: tuple[RewardFile, ...] = ()
    # Replaces `model.name`. It is a folder, or a name that this machine's user gave.
    model: str | None = None
    device: str = "auto"
    threads: int | None = None
    # The sampler's precision. Checks are always in float32.
    precision: Precision | None = None
    # None means the engine that the home remembers, or else `auto` in a node and transformers elsewhere.
    engine: Engine | None = None
    memory: Memory = field(default_factory=Memory)
    # In a heterogeneous swarm, this member's own choice in place of the manifest's.
    defenses: tuple[str, ...] | None = None
    judge: LocalJudge = field(default_factory=LocalJudge)
    # The commit to load, by a model's or data set's name on the hub. Any other name follows its branch.
    revisions: Mapping[str, str] = field(default_factory=dict)

    def with_revisions_of(self, genesis: Genesis) -> "Local":
        """Return these settings with the commits that a founding record pins."""
        return replace(self, revisions={**self.revisions, **genesis.revisions})

    def pinned(self, task: TaskSettings) -> TaskSettings:
        """Return a task's settings with the pinned commits in the names of its data sets."""
        names = {"data": task.data, "eval_data": task.eval_data}
        on_hub = {key: name for key, name in names.items() if hub_name(name)}
        return task.model_copy(
            update={key: at_commit(name, self.revisions.get(name)) for key, name in on_hub.items()}
        )

    def with_remembered(self, remembered: Remembered) -> "Local":
        """Return these settings, with a home's filling the gaps. Data, model and defenses are the home's."""
        stored_judge = remembered.judge.model_copy(update={"seal": remembered.judge.seal or ""})
        return replace(
            self,
            data=remembered.data,
            eval_data=remembered.eval_data,
            rewards=self.rewards or recalled(remembered.rewards),
            model=remembered.model,
            threads=self.threads or remembered.threads,
            precision=self.precision or remembered.precision,
            engine=self.engine or remembered.engine,
            memory=remembered.memory.model_copy(update=self.memory.model_dump(exclude_unset=True)),
            defenses=remembered.defenses,
            revisions=remembered.revisions,
            judge=stored_judge.model_copy(update=self.judge.model_dump(exclude_unset=True)),
        )


def published(manifest: Manifest, local: Local) -> tuple[Manifest, Local]:
    """Return the manifest as peers get it, and the local settings with the paths that it had.

    Each local path in the user's own manifest is replaced by a label, so the swarm id does not depend on it.
    """
    labels = {}
    task = manifest.task
    if not task.data and task.prompt != DEFAULT_TASK.prompt:
        raise InputError("task.prompt is filled in from the columns of task.data, and that is not set")
    for key, name in {"task.data": task.data, "task.eval_data": task.eval_data}.items():
        if name:
            labels[key] = data_source(name, key)
            if not hub_name(labels[key]):
                local = with_data_file(local, key, labels[key])
                labels[key] = FILE_LABEL + Path(name).name
    if task.name == CUSTOM and task.instruction == AUTO and manifest.model.name in EMBEDDED:
        # The embedded models know the form already, and cannot read the words that ask for it.
        labels["task.instruction"] = ""
    if folder := local_folder(manifest.model.name):
        labels["model.name"] = FOLDER_LABEL + folder.name
        local = replace(local, model=str(folder))
    return manifest.changed(labels), local


def data_source(name: str | Path, setting: str) -> str:
    """Return what a name that the user typed stands for: a file's full path, or a labelled hub name."""
    return as_hub_name(str(name), Path()) or str(existing_file(name, setting))


def as_hub_name(name: str, folder: Path) -> str | None:
    """Return the name with its `hub:` label, or None if it is a path.

    A name without the label is a hub name if it has the form OWNER/NAME, has no data file's suffix, and
    nothing in `folder` is called OWNER.
    """
    if hub_name(name):
        return name
    owner, suffix = name.partition("/")[0], Path(name).suffix.lower()
    is_hub = HUB_NAME.fullmatch(name) and suffix not in FILE_SUFFIXES and not (folder / owner).exists()
    return HUB_LABEL + name if is_hub else None


def with_data_file(local: Local, setting: str, name: str) -> Local:
    """Return the settings with this file as the copy of `setting`: `task.data` or `task.eval_data`."""
    path = existing_file(name, setting)
    return replace(local, data=path) if setting == "task.data" else replace(local, eval_data=path)


def existing_file(name: str | Path, setting: str) -> Path:
    """Return the file's full path, or raise an InputError that names the setting."""
    path = user_path(name)
    if not path.is_file():
        raise InputError(
            f"{setting}: {path} is not a file" if path.exists() else f"{setting}: no such file: {path}"
        )
    return path.absolute()


def absent_files(local: Local) -> list[str]:
    """Return each flag whose file or folder is not there, with its path."""
    files = [("--data", local.data), ("--eval-data", local.eval_data)]
    files += [("--reward", each.path) for each in local.rewards]
    # A name that is no full path may be on the hub.
    files += [("--model", Path(local.model))] if local.model and Path(local.model).is_absolute() else []
    return [f"{flag} {path}" for flag, path in files if path and not path.exists()]


def plugins_of(manifest: Manifest, local: Local) -> list[tuple[entry_points.PluginKind, str]]:
    """Return the kind and name of each plug-in that this node needs for the swarm."""
    own = local.defenses if manifest.heterogeneous else None
    plugins: list[tuple[entry_points.PluginKind, str]] = [("task", manifest.task.name)]
    plugins += [("reward", manifest.task.reward)]
    return plugins + [("defense", name) for name in (manifest.defenses if own is None else own)]


def require_local_copies(manifest: Manifest, local: Local) -> None:
    """Raise InputError if the swarm needs a plug-in, data file or model folder that this machine lacks."""
    for kind, plugin in plugins_of(manifest, local):
        entry_points.require_for_swarm(kind, plugin)
    if manifest.task.data and local.data is None and not hub_name(manifest.task.data):
        name = manifest.task.data.removeprefix(FILE_LABEL)
        raise InputError(f"this swarm trains on the file {name!r:.100}; get a copy and name it with --data")
    require_model_copy(manifest, local)


def require_model_copy(manifest: Manifest, local: Local) -> None:
    """Raise InputError if the swarm's model is a folder that this machine lacks."""
    if manifest.model.name.startswith(FOLDER_LABEL) and local.model is None:
        name = manifest.model.name.removeprefix(FOLDER_LABEL)
        raise InputError(
            f"this swarm trains the model folder {name!r:.100}; get a copy and name it with --model"
        )
