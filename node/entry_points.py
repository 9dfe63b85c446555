"""Finds and loads rewards, tasks, attacks and defenses by entry point. A manifest holds only their names."""

import sys
from hashlib import sha256
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from dgrpo.node.errors import InputError, first_line

PluginKind = Literal["reward", "task", "attack", "defense"]

# A plug-in must have every method of one of its kind's sets. Otherwise it would fail in mid-round, or, as
# a defense, quietly do nothing.
_METHODS: dict[PluginKind, list[tuple[str, ...]]] = {
    "reward": [("validate", "score")],
    "task": [("training_rows", "held_out_rows", "validate", "prompt", "stated_value", "reward")],
    "attack": [("drill", "payload", "unsuitable", "contribute", "succeeded")],
    "defense": [("flaw",), ("drops", "accepts"), ("drops", "keeps"), ("drops", "weigh", "suspects")],
}
# For each module outside dgrpo: its spec, which a reload replaces, and its source's digest when first loaded.
_imported: dict[str, tuple[ModuleSpec | None, str]] = {}


def installed(kind: PluginKind) -> list[str]:
    """Return the names of the installed plug-ins of this kind."""
    return sorted(entry_points(group=f"dgrpo.{kind}s").names)


def require(kind: PluginKind, name: str) -> None:
    """Raise InputError, listing those that are installed, if this plug-in is not."""
    if name not in (names := installed(kind)):
        raise InputError(f"unknown {kind} {name!r:.80}; installed: {', '.join(names) or 'none'}")


def require_for_swarm(kind: PluginKind, name: str) -> None:
    """Raise InputError, with advice for a joiner, if a plug-in that the swarm uses is not installed."""
    if name not in installed(kind):
        raise InputError(
            f"{not_installed(kind, name)}; "
            "ask the founder which package has that plug-in, and install it if you trust it"
        )


def not_installed(kind: PluginKind, name: str) -> str:
    return f"this swarm uses the {kind} {name!r:.80}, which is not installed here"


def load(kind: PluginKind, name: str) -> Any:
    """Import the plug-in, and return its class."""
    point = _entry_point(kind, name)
    try:
        loaded = point.load()
    except Exception as error:
        raise _broken(kind, name, f"cannot be imported ({_cause(error)})") from error
    if _is_outside(point):
        spec = sys.modules[point.module].__spec__
        if point.module not in _imported or _imported[point.module][0] is not spec:
            _imported[point.module] = spec, _source_digest(point)
    return loaded


def version(kind: PluginKind, name: str) -> str | None:
    """Return the name and version of the plug-in's package, or None if the plug-in is dgrpo's own."""
    point = _entry_point(kind, name)
    return _package(point) if _is_outside(point) else None


def edition(kind: PluginKind, name: str) -> str:
    """Return text that changes with the plug-in's version and, unless it is dgrpo's own, with its source."""
    point = _entry_point(kind, name)
    label = f"{name} {point.value} {_package(point)}"
    if not _is_outside(point):
        return label
    load(kind, name)
    # In a notebook, the old code's results would be kept as the new code's.
    if (digest := _source_digest(point)) != _imported[point.module][1]:
        raise InputError(
            f"the {kind} {name!r} was edited after Python imported it; restart, or reload {point.module}"
        )
    return f"{label} {digest}"


def build(kind: PluginKind, name: str, *arguments: object) -> Any:
    """Make the plug-in from these arguments, and check that it has its protocol's methods."""
    make = load(kind, name)
    try:
        plugin = make(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise _broken(kind, name, f"failed to start ({_cause(error)})") from error
    lacking = [[each for each in methods if not hasattr(plugin, each)] for methods in _METHODS[kind]]
    if all(lacking):
        raise _broken(kind, name, f"lacks {', or '.join(' and '.join(methods) for methods in lacking)}")
    return plugin


def _entry_point(kind: PluginKind, name: str) -> EntryPoint:
    require(kind, name)
    points = {point.value: point for point in entry_points(group=f"dgrpo.{kind}s", name=name)}
    # Which came first would depend on the machine.
    if len(points) > 1:
        packages = " and ".join(sorted(map(_package, points.values())))
        raise InputError(f"{packages} both have a {kind} named {name!r}; uninstall one")
    return points.popitem()[1]


def _is_outside(point: EntryPoint) -> bool:
    return not point.module.startswith("dgrpo.")


def _source_digest(point: EntryPoint) -> str:
    """Hash the whole top-level package, since an entry point's module may import the rest."""
    top = sys.modules[point.module.partition(".")[0]]
    files = [path for folder in getattr(top, "__path__", ()) for path in sorted(Path(folder).rglob("*.py"))]
    digest = sha256()
    for path in filter(Path.is_file, files or [Path(getattr(top, "__file__", None) or "")]):
        digest.update(sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _broken(kind: PluginKind, name: str, fault: str) -> InputError:
    package = _package(_entry_point(kind, name))
    return InputError(f"the {kind} {name!r} of {package} {fault}; mend that package or uninstall it")


def _package(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.module


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
