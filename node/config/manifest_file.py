"""Reads and writes manifests as TOML files, and reads settings as people type them."""

import json
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli
import tomlkit

from dgrpo.node import entry_points
from dgrpo.node.config.local import as_hub_name
from dgrpo.node.config.presets import DEFAULT_PRESET, preset_settings
from dgrpo.node.data.backslashes import swallowed_command
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.store.files import replacing
from dgrpo.node.swarm.manifest import EARLIER_DEFAULTS, Manifest, flatten, require_valid
from dgrpo.node.swarm.section import Section
from dgrpo.node.swarm.task_settings import AUTO, CUSTOM, CUSTOM_ONLY, FIXED_TASKS, TaskSettings, as_labels
from dgrpo.node.tasks.reward_files import RewardFile, function_names

VERSION = 1
MAX_BYTES = 2**20
FUNCTIONS = "task.reward_functions"
WITHOUT_EXAMPLES = ("arithmetic", "arithmetic-code")

# The pattern of a line with a common mistake, and the advice for it.
_SLIPS = {
    r"[=\[,]\s*[\u2018-\u201e\u00ab]|[\u2018-\u201e\u00bb]\]?$": "use straight quotes, not curly ones",
    r"\u00a0": "it has a no-break space; type a plain one",
    r'"[^"]*\\': "put text that has a backslash in 'single quotes'",
    r"=\s*-?\d+,\d": "write numbers with a decimal point, and no commas",
    r"=\s*(True|TRUE|False|FALSE)\b": "write true and false in lower case",
    r"^[\w.]+\s*=\s*(?!true|false)[A-Za-z]": 'put text in "quotes"',
    r"^[\w.]+\s*:": "write KEY = VALUE",
}


def resolve_manifest(
    swarm_file: Path | None,
    preset: str | None,
    settings: Mapping[str, Any],
    drill: Mapping[str, Any] | None = None,
    rewards: Sequence[RewardFile] = (),
) -> Manifest:
    """Return the manifest that a file or preset gives, with these settings applied.

    `settings` outrank the file or preset, which outranks the `drill` settings. `rewards` are the files
    that `--reward` names.
    """
    given = _without_auto_task(_base_settings(swarm_file, preset) | dict(settings))
    # A preset's task and examples give way to the user's other settings. The user's own never do.
    stated = given.keys() if swarm_file else given.keys() & settings.keys()
    if rewards and FUNCTIONS not in settings:
        given[FUNCTIONS] = function_names(rewards, given.get(FUNCTIONS, ()))
    if given.get("topology") == "horizontal":
        # Rows cannot be chosen there, whatever the drill would like.
        given.setdefault("prompts", "dealt")
    if given.get("heterogeneous"):
        # No seed can be checked there.
        given.setdefault("defenses", [])
    manifest = Manifest().changed({**(drill or {}), **given})
    manifest = _with_fitting_task(manifest, named="task.name" in stated)
    manifest = _with_fitting_examples(manifest, stated="task.examples" in stated)
    manifest = _with_fitting_reward(manifest, stated)
    entry_points.require("task", manifest.task.name)
    entry_points.require("reward", manifest.task.reward)
    for name in manifest.defenses:
        entry_points.require("defense", name)
    return manifest


def unstated_changed_defaults(
    swarm_file: Path | None, preset: str | None, settings: Mapping[str, Any]
) -> set[str]:
    """Return the keys of `EARLIER_DEFAULTS` that none of these sets. An existing swarm keeps its own."""
    return EARLIER_DEFAULTS.keys() - _base_settings(swarm_file, preset).keys() - settings.keys()


def _base_settings(swarm_file: Path | None, preset: str | None) -> dict[str, Any]:
    if swarm_file and preset:
        raise InputError("give --swarm or --preset, not both")
    return read_settings(swarm_file) if swarm_file else preset_settings(preset or DEFAULT_PRESET)


def _with_fitting_task(manifest: Manifest, *, named: bool) -> Manifest:
    """Switch to the `custom` task if the user named no task but gave data of their own.

    Raises InputError if the task that remains would ignore one of the settings.
    """
    task, default = manifest.task, TaskSettings()
    # The fixed tasks ask for tags themselves.
    own = task.model_copy(update={"answer_in": AUTO}) if task.answer_in == "tags" else task
    unread = [key for key in CUSTOM_ONLY if getattr(own, key) != getattr(default, key)]
    if task.name not in FIXED_TASKS:
        return manifest
    if not named and task.data and (unread or task.reward_functions or task.name == default.name):
        return manifest.changed({"task.name": CUSTOM})
    if unread:
        raise InputError(
            f"the {task.name} task does not read task.{unread[0]}; set task.name to {CUSTOM}, with task.data"
        )
    return manifest


def _with_fitting_examples(manifest: Manifest, *, stated: bool) -> Manifest:
    """Set `task.examples` to 0 if the task would ignore it, or refuse it if the user stated it."""
    task = manifest.task
    replaced = task.name == CUSTOM and task.worked_examples
    if not task.examples or not (replaced or task.name in WITHOUT_EXAMPLES):
        return manifest
    if not stated:
        return manifest.changed({"task.examples": 0})
    if replaced:
        raise InputError("task.worked_examples takes the place of task.examples; set task.examples to 0")
    raise InputError(
        f"the {task.name} task does not read task.examples; "
        f"set it to 0, or task.name to {CUSTOM}, with task.data"
    )


def _with_fitting_reward(manifest: Manifest, stated: Collection[str]) -> Manifest:
    """Make the whole reply the answer where reward functions score it. Refuse settings that go unread."""
    task, default = manifest.task, TaskSettings()
    if not task.reward_functions:
        if task.reward_weights:
            raise InputError("task.reward_weights weighs reward functions; name those with --reward")
        return manifest
    for key in ("reward", "pattern", "match_case", "form_credit"):
        if f"task.{key}" in stated and getattr(task, key) != getattr(default, key):
            raise InputError(f"reward functions take the place of task.{key}; leave out that or --reward")
    is_unset = task.name == CUSTOM and task.answer_in == AUTO
    return manifest.changed({"task.answer_in": "whole"}) if is_unset else manifest


def _without_auto_task(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out `task.name = "auto"`, which means the same as naming no task."""
    return {key: value for key, value in settings.items() if (key, value) != ("task.name", AUTO)}


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's contents, or raise an InputError that names the file and the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        return _parse_toml(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8; save it again as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}{_line_and_advice(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    """Return a TOML text's contents. Raises ValueError if a LaTeX command's backslash became an escape."""
    contents = tomli.loads(text)
    if command := _swallowed_in(contents):
        unescaped = re.compile(rf"^(?!\s*#).*(?<!\\){re.escape(command)}")
        number = next((at for at, line in enumerate(text.split("\n"), start=1) if unescaped.match(line)), 0)
        raise ValueError(f"{f'line {number}: ' if number else ''}{_swallowed_advice(command)}")
    return contents


def _swallowed_in(value: object) -> str | None:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_swallowed_in, inner)), None)
    return swallowed_command(value) if isinstance(value, str) else None


def _swallowed_advice(command: str) -> str:
    return (
        f"in double quotes, the backslash of {command} makes a control character; "
        f"put the text in 'single quotes', or write \\{command}"
    )


def _line_and_advice(error: tomli.TOMLDecodeError) -> str:
    """Quote the line at fault, with advice if it has a common slip. The error seldom says what is wrong."""
    line = error.doc.split("\n")[error.lineno - 1].strip(" \t\r")
    advice = next((f"; {advice}" for slip, advice in _SLIPS.items() if re.search(slip, line)), "")
    return f" in {line!r:.80}{advice}" if line else ""


def read_settings(path: Path) -> dict[str, Any]:
    """Return a manifest file's settings by dotted key, each checked, and with its paths in full."""
    settings: dict[str, Any] = {}
    for key, value in flatten(read_toml(path)).items():
        if key.lower() in settings:
            raise InputError(f"{path} sets {key.lower()!r} twice, in different letter case")
        settings[key.lower()] = value
    if (version := settings.pop("version", VERSION)) != VERSION:
        raise InputError(f"{path} has version {version!r}, and this dgrpo reads version = {VERSION}")
    try:
        require_valid(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return paths_beside(_without_auto_task(settings), path.parent)


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Write every key with its comment. Paths are in full, so the file means the same wherever it is."""
    if manifest.task.name == TaskSettings().name and not manifest.task.data:
        # `auto` reads back as the default task, and as `custom` once the user fills in data.
        manifest = manifest.changed({"task.name": AUTO})
    lines = [
        "# The rules of a dgrpo swarm. A key that is left out takes its default.",
        f"version = {VERSION}",
    ]
    with replacing(path) as draft:
        draft.write_text("\n".join([*lines, *_commented(with_full_paths(manifest)), ""]), encoding="utf-8")


def with_full_paths(manifest: Manifest) -> Manifest:
    """Return the manifest with its relative paths resolved from the working directory."""
    return manifest.changed(paths_beside(manifest.flat(), Path()))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the settings in `--set KEY=VALUE` flags. Text needs no quotes, and a list may be written a,b."""
    # Though its default is a word, `replicas` also takes a number.
    defaults = Manifest().flat() | {"replicas": None}
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        table, _, entry = key.strip().rpartition(".")
        if isinstance(defaults.get(table.lower()), dict):
            settings[table.lower()] = _with_entry(settings.get(table.lower()), entry, text.strip())
            continue
        key = key.strip().lower()
        value = _parse_value(text.strip(), defaults.get(key))
        if command := _swallowed_in(value):
            raise InputError(f"--set {key}: {_swallowed_advice(command)}")
        # A joiner's flags are compared with the swarm's settings as they stand.
        settings[key] = as_labels(value) if key == "task.choices" else value
    return settings


def parse_names(text: str) -> list[str]:
    """Return the names in a comma-separated list. `none` is the empty list."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    return [] if names == ["none"] else names


def paths_beside(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings with each path in full. A relative path starts from `folder`."""
    full = dict(settings)
    for key in ("task.data", "task.eval_data", "model.name"):
        if (name := settings.get(key)) and isinstance(name, str):
            path = (folder / user_path(name)).absolute()
            if key != "model.name":
                full[key] = as_hub_name(name, folder) or str(path)
            elif name not in EMBEDDED and path.is_dir():
                full[key] = str(path)
    return full


def _with_entry(table: object, name: str, text: str) -> dict[str, Any]:
    """Return a table with one more typed value. People write Python's `False`, which as text is true."""
    value = _parse_value(text, False if text.lower() in ("true", "false") else None)
    return {**(table if isinstance(table, dict) else {}), name: value}


def _parse_value(text: str, default: object) -> object:
    """Read one typed value as TOML, or else as the type of the key's default."""
    try:
        value = tomli.loads(f"value = {text.lower() if isinstance(default, bool) else text}")["value"]
    except tomli.TOMLDecodeError:
        value = text
    if isinstance(default, list) and isinstance(value, str):
        return parse_names(value.removeprefix("[").removesuffix("]"))
    if isinstance(default, dict) and isinstance(value, str):
        # TRL's command line takes JSON.
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(default, float) and isinstance(value, str):
        # TOML has no `.5` or `1.`.
        with suppress(ValueError):
            return float(value)
    return text if isinstance(default, str) and not isinstance(value, str) else value


def as_toml(value: Any) -> str:
    """Return a value as it is written after a key's `=`."""
    if not isinstance(value, dict):
        return str(tomlkit.item(value).as_string())
    table = tomlkit.inline_table()
    table.update(value)
    return table.as_string()


def _commented(section: Section) -> list[str]:
    """Return a section's lines of TOML, with each key's description as a comment above it."""
    lines = []
    for name, value in section:
        if isinstance(value, Section):
            lines += ["", f"[{name}]", *_commented(value)[1:]]
        else:
            description = type(section).model_fields[name].description or ""
            comment = textwrap.wrap(description, 100, initial_indent="# ", subsequent_indent="# ")
            lines += ["", *comment, f"{name} = {as_toml(value)}"]
    return lines
