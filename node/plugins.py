"""Tasks, attacks and defenses are found by entry point. A manifest names one and never carries code."""

from importlib.metadata import entry_points
from typing import Any, Literal

from dgrpo.node.errors import InputError

PluginKind = Literal["task", "attack", "defense"]


def installed(kind: PluginKind) -> list[str]:
    return sorted(entry_points(group=f"dgrpo.{kind}s").names)


def require(kind: PluginKind, name: str) -> None:
    if name not in (names := installed(kind)):
        raise InputError(f"unknown {kind} {name!r:.80}; installed: {', '.join(names) or 'none'}")


def load(kind: PluginKind, name: str) -> Any:
    require(kind, name)
    return entry_points(group=f"dgrpo.{kind}s")[name].load()
