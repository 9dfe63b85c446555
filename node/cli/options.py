"""Declares and parses the flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ValidationError
from typer import Option

from dgrpo.node.config.local import data_source
from dgrpo.node.config.manifest_file import parse_assignments, parse_names
from dgrpo.node.config.presets import DEFAULT_PRESET, PRESETS
from dgrpo.node.errors import InputError
from dgrpo.node.judging.api_key import seal_of
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.settings import Engine, Memory
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.manifest import bad_value

Settings = TypeVar("Settings", bound=BaseModel)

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
Threads = Annotated[
    int | None,
    Option(
        "--threads",
        min=1,
        max=1024,
        metavar="N",
        help="Torch threads. A native swarm's members need the founder's number.",
    ),
]
JudgeAssignments = Annotated[
    list[str] | None,
    Option(
        "--judge",
        metavar="KEY=VALUE",
        help="This machine's judge: url, model, batch, timeout, retries, patience.",
    ),
]
MemoryAssignments = Annotated[
    list[str] | None,
    Option(
        "--memory",
        metavar="KEY=VALUE",
        help="Trade speed for memory: activations or vllm_cache in GB, sampler_tokens or check_tokens.",
    ),
]
EngineName = Annotated[
    Engine | None, Option("--engine", help="The sampler. `auto` is vLLM on CUDA, if it is installed.")
]
Device = Annotated[str, Option("--device", metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
DataCopy = Annotated[Path | None, Option(metavar="PATH", help="This machine's copy of the data file.")]
Rewards = Annotated[
    list[str] | None,
    Option(
        "--reward",
        metavar="FILE[:NAME]",
        help="A reward function as for TRL or verl, or a copy of the swarm's file. May be repeated.",
    ),
]
TensorBoard = Annotated[bool, Option(help="Write TensorBoard's event files, in the home or in --out.")]
Wandb = Annotated[
    bool, Option("--wandb", help="Log to Weights & Biases, in the project $WANDB_PROJECT, or else dgrpo.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def flag_settings(
    assignments: list[str] | None,
    defenses: str | None = None,
    rounds: int | None = None,
    data: str | None = None,
) -> dict[str, Any]:
    """Return the manifest keys that `--set`, `--defense`, `--rounds` and `--data` change."""
    settings = parse_assignments(assignments or [])
    if defenses is not None:
        settings["defenses"] = parse_names(defenses)
    if data:
        settings["task.data"] = data_source(data, "--data")
    return settings if rounds is None else settings | {"rounds": rounds}


def local_judge(assignments: list[str] | None) -> LocalJudge:
    """Parse the `--judge KEY=VALUE` flags."""
    given = _pairs(assignments)
    if given.get("model") and (folder := user_path(given["model"])).is_dir():
        # A resumed node may be started from another folder.
        given["model"] = str(folder.absolute())
    if url := given.get("url"):
        given["seal"] = seal_of(url)
    return _validated(LocalJudge, given, "--judge")


def local_memory(assignments: list[str] | None) -> Memory:
    """Parse the `--memory KEY=VALUE` flags."""
    return _validated(Memory, _pairs(assignments), "--memory")


def _pairs(assignments: list[str] | None) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, _, value in (each.partition("=") for each in assignments or [])
    }


def _validated(kind: type[Settings], given: dict[str, str], flag: str) -> Settings:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InputError(f"{flag}: {bad_value(error)}") from None
