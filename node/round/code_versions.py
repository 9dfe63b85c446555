"""Names the outside code that a swarm runs, for its founding record. The code itself never travels."""

from collections.abc import Mapping

from dgrpo.node import entry_points
from dgrpo.node.errors import InputError
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.function_task import FunctionTask
from dgrpo.node.tasks.task import Task

_FUNCTION = "reward function "


def plugin_key(kind: entry_points.PluginKind, name: str) -> str:
    """Return the name under which a founding record has the package of a plug-in."""
    return f"{kind} plug-in {name}"


def function_key(name: str) -> str:
    """Return the name under which a founding record has the digest of a reward function's file."""
    return _FUNCTION + name


def code_versions(manifest: Manifest, task: Task) -> dict[str, str]:
    """Return the digest of each reward function's file, and the version of each outside plug-in."""
    plugins: list[tuple[entry_points.PluginKind, str]] = [("task", manifest.task.name)]
    plugins += [("reward", manifest.task.reward)]
    # In a heterogeneous swarm, each member chooses its own defenses.
    plugins += [("defense", name) for name in manifest.defenses if not manifest.heterogeneous]
    versions = {plugin_key(kind, name): entry_points.version(kind, name) for kind, name in plugins}
    functions = task.functions if isinstance(task, FunctionTask) else ()
    files = {function_key(each.name): each.digest for each in functions}
    return {name: version for name, version in versions.items() if version} | files


def require_same_code(own: Mapping[str, str], founding: Mapping[str, str]) -> None:
    """Raise unless this machine's code is the founder's, as far as the founding record names it."""
    for name, version in own.items():
        if (founders := founding.get(name, version)) == version:
            continue
        if name.startswith(_FUNCTION):
            raise InputError(
                f"your file with the {name} differs from the swarm's, or a module beside it that it imports "
                "does; name the founder's copy with --reward, or go on with yours by `dgrpo-node fork`"
            )
        raise InputError(
            f"this swarm's {name} is from {founders!r:.100}, and yours from {version!r}; "
            "install that version, or go on with yours by `dgrpo-node fork`"
        )
