"""Flags that several commands take, and the manifest that they add up to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dgrpo.node import plugins
from dgrpo.node.errors import InputError
from dgrpo.node.store.manifest_file import parse_assignments, parse_names, read_settings
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.presets import DEFAULT_PRESET, PRESETS, preset_settings

DEFAULT_HOME = Path("~/.dgrpo")

HomeFolder = Annotated[Path, Option("--home", envvar="DGRPO_HOME", metavar="DIR", help="The node's folder.")]
SwarmFile = Annotated[Path | None, Option("--swarm", metavar="FILE", help="A manifest, as `init` writes.")]
Preset = Annotated[
    str | None,
    Option("--preset", metavar="NAME", help=f"{', '.join(PRESETS)}. The default is {DEFAULT_PRESET}."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a manifest key. May be repeated.")
]
AttackName = Annotated[str | None, Option("--attack", metavar="NAME", help="Run this attack, as a drill.")]
DefenseNames = Annotated[
    str | None, Option("--defense", metavar="NAME,...", help="The defenses to run, or `none`.")
]
Rounds = Annotated[
    int | None, Option("--rounds", min=0, metavar="N", help="Stop after round N. 0 only evaluates.")
]
Device = Annotated[str, Option("--device", metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def flag_settings(assignments: list[str] | None, defenses: str | None = None) -> dict[str, Any]:
    settings = parse_assignments(assignments or [])
    return settings if defenses is None else settings | {"defenses": parse_names(defenses)}


def resolve_manifest(
    swarm_file: Path | None,
    preset: str | None,
    settings: Mapping[str, Any],
    drill: Mapping[str, Any] | None = None,
) -> Manifest:
    """Flags outrank the file or preset, which outranks a drill's settings."""
    if swarm_file and preset:
        raise InputError("give --swarm or --preset, not both")
    base = read_settings(swarm_file) if swarm_file else preset_settings(preset or DEFAULT_PRESET)
    manifest = Manifest().changed({**(drill or {}), **base, **settings})
    plugins.require("task", manifest.task.name)
    for name in manifest.defenses:
        plugins.require("defense", name)
    return manifest
