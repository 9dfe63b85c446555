"""Writes the manifest's page of the manual from its fields: python -m dgrpo.node.config.manifest_page FILE"""

from pathlib import Path
from typing import Annotated, Any

import typer

from dgrpo.node.config.manifest_file import VERSION, as_toml
from dgrpo.node.config.presets import DEFAULT_PRESET, PRESETS
from dgrpo.node.swarm.manifest import MAX_ROUND_TOKENS, MAX_SLOTS, Manifest
from dgrpo.node.swarm.section import Section

COMMAND = "python -m dgrpo.node.config.manifest_page docs/manifest.md"

Schema = dict[str, Any]

_INTRODUCTION = f"""<!-- Generated from node/swarm/ by: {COMMAND} -->
# The manifest

A manifest holds a swarm's settings, as a TOML file with `version = {VERSION}`. The founder writes it, and
joiners get it from their peers.

    dgrpo-node init swarm.toml --preset smol    # every key, with its comment
    dgrpo-node doctor --swarm swarm.toml
    dgrpo-node start --swarm swarm.toml --set grpo.lr=2e-5

`--set` overrides the file or [preset](#presets). There, text needs no quotes, and a list may be written
`a,b`. A relative path in a file starts from the file's folder. After founding, a few settings can be
[amended](amendments.md), and the rest need a [fork](unattended.md#forking).

Each key is listed with its default, and its range or choices. A round has at most {MAX_SLOTS:,} completions
and {MAX_ROUND_TOKENS:,} tokens, and no text has more than 4,096 characters."""

_BOUNDS = {"minimum": "≥ {}", "exclusiveMinimum": "> {}", "maximum": "≤ {}", "exclusiveMaximum": "< {}"}


def page() -> str:
    """Return the whole page as Markdown."""
    defaults = Manifest()
    parts = [_INTRODUCTION, "## The top level", _keys(defaults, "")]
    for name, value in defaults:
        if isinstance(value, Section):
            parts += [f"## `[{name}]`", _keys(value, f"{name}.")]
    parts += ["## Presets", f"`{DEFAULT_PRESET}` is the defaults. The others change these keys:", _presets()]
    return "\n\n".join(parts) + "\n"


def _keys(section: Section, prefix: str) -> str:
    """Return the list of a section's keys."""
    fields, defaults = section.model_json_schema()["properties"], section.model_dump()
    return "\n".join(
        _entry(prefix + name, defaults[name], fields[name])
        for name, value in section
        if not isinstance(value, Section)
    )


def _entry(key: str, default: Any, field: Schema) -> str:
    values = _values(field)
    return f"- {_setting(key, default)}{f' ({values})' if values else ''}: {field['description']}"


def _values(field: Schema) -> str:
    """Describe the choices, range or number of items that a field's JSON schema allows."""
    if "enum" in field:
        return ", ".join(f"`{each}`" for each in field["enum"])
    if "anyOf" in field:
        return ", ".join(map(_values, field["anyOf"]))
    if "maxItems" in field:
        return f"{field.get('minItems', 0)}\N{EN DASH}{field['maxItems']:,} items"
    if "minimum" in field and "maximum" in field:
        return f"{field['minimum']:,}\N{EN DASH}{field['maximum']:,}"
    return ", ".join(wording.format(f"{field[name]:,}") for name, wording in _BOUNDS.items() if name in field)


def _presets() -> str:
    """Return the list of presets, each with the keys that it changes."""
    defaults, lines = Manifest().flat(), []
    for name, settings in PRESETS.items():
        flat = Manifest().changed(settings).flat()
        if changes := [_setting(key, value) for key, value in flat.items() if value != defaults[key]]:
            lines.append(f"- **`{name}`**: {', '.join(changes)}")
    return "\n".join(lines)


def _setting(key: str, value: Any) -> str:
    return f"`{key} = {as_toml(value)}`"


def main(file: Annotated[Path, typer.Argument(help="The page to write.")] = Path("docs/manifest.md")) -> None:
    file.write_text(page(), encoding="utf-8")
    print(f"Wrote {file}.")


if __name__ == "__main__":
    typer.run(main)
