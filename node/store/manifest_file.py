"""Manifests as TOML files, and settings as people type them."""

import textwrap
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from dgrpo.node.errors import InputError
from dgrpo.node.policy.source import EMBEDDED
from dgrpo.node.store.files import replacing
from dgrpo.node.swarm.manifest import Manifest, Section, flatten

VERSION = 1
MAX_BYTES = 2**20


def read_settings(path: Path) -> dict[str, Any]:
    """The dotted keys that a file sets, checked, with its paths made relative to the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"a manifest has at most {MAX_BYTES:,} bytes")
        settings = flatten(tomllib.loads(data.decode("utf-8-sig")))
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise InputError(f"it has version {version!r}, and this dgrpo reads {VERSION}")
        manifest = Manifest().changed(settings)
    except OSError as error:
        raise InputError(f"cannot read the manifest {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8; save it again as UTF-8") from None
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    return settings | _full_paths(manifest, path.parent)


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Paths are written in full, so that the file means the same wherever it is."""
    lines = [
        "# The rules of a dgrpo swarm. A key that is left out takes its default.",
        f"version = {VERSION}",
    ]
    with replacing(path) as draft:
        draft.write_text("\n".join([*lines, *_commented(with_full_paths(manifest)), ""]), encoding="utf-8")


def with_full_paths(manifest: Manifest) -> Manifest:
    return manifest.changed(_full_paths(manifest, Path()))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Each is KEY=VALUE. Text needs no quotes, and a list may be written a,b."""
    defaults, settings = Manifest().flat(), {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        settings[key.strip()] = _typed(text.strip(), defaults.get(key.strip()))
    return settings


def parse_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    return [] if names == ["none"] else names


def _full_paths(manifest: Manifest, folder: Path) -> dict[str, str]:
    names = {"task.data": manifest.task.data, "task.eval_data": manifest.task.eval_data}
    model = manifest.model.name
    if model not in EMBEDDED and (folder / Path(model).expanduser()).is_dir():
        names["model.name"] = model
    return {key: str((folder / Path(name).expanduser()).absolute()) for key, name in names.items() if name}


def _typed(text: str, default: object) -> object:
    try:
        value = tomllib.loads(f"value = {text.lower() if isinstance(default, bool) else text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    if isinstance(default, list) and isinstance(value, str):
        return parse_names(value.removeprefix("[").removesuffix("]"))
    if isinstance(default, float) and isinstance(value, str):
        # TOML has no `.5` or `1.`.
        with suppress(ValueError):
            return float(value)
    return text if isinstance(default, str) and not isinstance(value, str) else value


def _commented(section: Section) -> list[str]:
    lines = []
    for name, value in section:
        if isinstance(value, Section):
            lines += ["", f"[{name}]", *_commented(value)[1:]]
        else:
            description = type(section).model_fields[name].description or ""
            comment = textwrap.wrap(description, 100, initial_indent="# ", subsequent_indent="# ")
            lines += ["", *comment, f"{name} = {tomlkit.item(value).as_string()}"]
    return lines
