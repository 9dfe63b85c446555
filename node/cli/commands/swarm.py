"""The `swarm` and `lab` commands, which run a whole swarm on this machine, as processes or in one."""

import logging
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Option

from dgrpo.node.cli import options
from dgrpo.node.cli.heavy_imports import heavy_imports
from dgrpo.node.cli.local_swarm import LocalSwarm, output_names
from dgrpo.node.cli.views.progress import showing_progress
from dgrpo.node.cli.views.run import show_attack_hint, show_result, show_round
from dgrpo.node.config.local import Local, published
from dgrpo.node.config.manifest_file import (
    parse_names,
    read_settings,
    unstated_changed_defaults,
    with_full_paths,
    write_manifest,
)
from dgrpo.node.config.presets import kept_from_earlier_preset
from dgrpo.node.errors import InputError
from dgrpo.node.lab.results import Result, mean_result
from dgrpo.node.lab.scenario import Scenario, make_scenario
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.metrics.sinks.reporting import Reporter, reporting
from dgrpo.node.metrics.sinks.wandb_run import Run, require_wandb
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.settings import Engine
from dgrpo.node.store.home import Home
from dgrpo.node.store.metrics_file import append_metrics
from dgrpo.node.store.out_folder import reserve_names
from dgrpo.node.swarm.manifest import EARLIER_DEFAULTS, MAX_MEMBERS, Manifest
from dgrpo.node.tasks.reward_files import reward_files

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"

Nodes = Annotated[
    int, Option("--nodes", min=1, max=MAX_MEMBERS, metavar="N", help="Members, attackers included.")
]
Attackers = Annotated[
    int, Option("--attackers", min=0, metavar="N", help="How many of them run --attack. 0 is its clean run.")
]
Models = Annotated[
    str,
    Option("--models", metavar="NAME,...", help="Make the swarm heterogeneous: nodes take these in turn."),
]
Data = Annotated[
    str | None, Option("--data", metavar="PATH", help="The rows to train on, as a file or hub name.")
]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="Keep the manifest, result and homes here.")]


def swarm(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    data: Data = None,
    rewards: options.Rewards = None,
    nodes: Nodes = 4,
    attack: options.AttackName = None,
    attackers: Attackers = 1,
    defenses: options.DefenseNames = None,
    models: Models = "",
    rounds: options.Rounds = None,
    threads: options.Threads = 1,
    device: options.Device = "auto",
    engine: options.EngineName = None,
    memory: options.MemoryAssignments = None,
    judge: options.JudgeAssignments = None,
    out: Out = None,
    tensorboard: options.TensorBoard = True,
    wandb: options.Wandb = False,
    as_json: options.AsJson = False,
) -> None:
    """Train with real node processes on this machine."""
    settings = options.flag_settings(assignments, defenses, rounds, data)
    scenario = make_scenario(
        swarm_file,
        preset,
        _kept_settings(out, swarm_file, preset, settings) | settings,
        nodes=nodes,
        attack=attack,
        attackers=attackers,
        models=parse_names(models),
        rewards=reward_files(rewards),
    )
    options.local_judge(judge)
    options.local_memory(memory)
    flags = [f"--threads={threads}", f"--device={device}", *(f"--judge={each}" for each in judge or [])]
    flags += [f"--engine={engine or Engine.AUTO}", *(f"--memory={each}" for each in memory or [])]
    flags += [f"--reward={each}" for each in scenario.rewards]
    flags += [] if tensorboard and out else ["--no-tensorboard"]
    if wandb:
        require_wandb()
    out = out and user_path(out)
    if wandb and not out:
        # An offline run must outlast the homes.
        os.environ.setdefault("WANDB_DIR", str(Path.cwd()))
    with nullcontext(out) if out else TemporaryDirectory(prefix="dgrpo-swarm-") as folder:
        manifest_file = _prepare_out_folder(Path(folder), output_names(nodes), scenario.manifest, swarm_file)
        local_swarm = LocalSwarm(scenario, manifest_file, flags, wandb=wandb)
        log.info("starting %d %s in %s", nodes, "node" if nodes == 1 else "nodes", folder)
        with showing_progress(scenario.manifest.rounds) as progress:
            result = local_swarm.run(partial(show_round, progress, attack), progress.show_states)
    _save_result(out, result)
    show_result(result, attack, as_json=as_json)
    show_attack_hint(scenario, settings)


def lab(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    data: Data = None,
    rewards: options.Rewards = None,
    nodes: Nodes = 4,
    attack: options.AttackName = None,
    attackers: Attackers = 1,
    defenses: options.DefenseNames = None,
    models: Models = "",
    rounds: options.Rounds = None,
    threads: options.Threads = 1,
    device: options.Device = "auto",
    engine: options.EngineName = None,
    memory: options.MemoryAssignments = None,
    judge: options.JudgeAssignments = None,
    out: Out = None,
    tensorboard: options.TensorBoard = True,
    wandb: options.Wandb = False,
    as_json: options.AsJson = False,
    seeds: Annotated[int, Option(min=1, metavar="N", help="Run N seeds, from the manifest's on.")] = 1,
) -> None:
    """Train the same swarm in one process, with no network."""
    settings = options.flag_settings(assignments, defenses, rounds, data)
    scenario = make_scenario(
        swarm_file,
        preset,
        _kept_settings(out, swarm_file, preset, settings) | settings,
        nodes=nodes,
        attack=attack,
        attackers=attackers,
        models=parse_names(models),
        rewards=reward_files(rewards),
    )
    # A process has room for one vLLM.
    if seeds == 1 and not models:
        engine = engine or Engine.AUTO
    elif engine in (Engine.VLLM, Engine.AUTO):
        raise InputError("one process runs one vLLM, so --seeds and --models need --engine transformers")
    local = Local(
        device=device,
        threads=threads,
        engine=engine,
        memory=options.local_memory(memory),
        judge=options.local_judge(judge),
    )
    manifest = scenario.manifest
    if wandb:
        require_wandb()
    events = None
    if out := out and user_path(out):
        metrics, events = Home(out).metrics_file, Home(out).tensorboard_folder if tensorboard else None
        names = [metrics.name, f"{metrics.name}.1", *([events.name] if events else [])]
        _prepare_out_folder(out, names, manifest, swarm_file)
        metrics.unlink(missing_ok=True)
        if events and events.exists():
            shutil.rmtree(events)
    with heavy_imports():
        from dgrpo.node.lab.run import run_lab

    runs, group = [], f"lab-{secrets.token_hex(4)}"
    for seeded in scenario.with_seeds(seeds):
        seed = f"seed-{seeded.manifest.seed}"
        name, folder = f"{group}-{seed}", events / seed if events and seeds > 1 else events
        run = Run(name, name, group, published(seeded.manifest, local)[0], out) if wandb else None
        with reporting(folder, run) as reporter, showing_progress(manifest.rounds) as progress:
            on_summary = partial(_save_metrics, out, seeded, reporter)
            runs.append(ended := run_lab(seeded, local, partial(show_round, progress, attack), on_summary))
            reporter.evaluation(0, ended.before)
            reporter.evaluation(ended.rounds if ended.halted_at is None else ended.halted_at, ended.after)
    result = mean_result(runs)
    _save_result(out, result)
    show_result(result, attack, as_json=as_json)
    show_attack_hint(scenario, settings)


def _save_result(out: Path | None, result: Result) -> None:
    if out:
        (out / RESULT_FILE).write_text(result.model_dump_json(), encoding="utf-8")


def _save_metrics(out: Path | None, scenario: Scenario, reporter: Reporter, summary: RoundSummary) -> None:
    reporter.round(summary)
    if out:
        append_metrics(Home(out).metrics_file, {"seed": scenario.manifest.seed} | summary.metrics())


def _kept_settings(
    out: Path | None, swarm_file: Path | None, preset: str | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings that an earlier run in `out` keeps, though its defaults or preset have changed."""
    if not (out and (path := user_path(out) / "swarm.toml").is_file()):
        return {}
    kept = EARLIER_DEFAULTS | read_settings(path)
    unstated = unstated_changed_defaults(swarm_file, preset, settings)
    return {key: kept[key] for key in unstated} | kept_from_earlier_preset(preset, kept)


def _prepare_out_folder(
    folder: Path, names: Sequence[str], manifest: Manifest, swarm_file: Path | None
) -> Path:
    """Claim the names that the run will write in the folder, and return the path of its manifest file."""
    path = folder.absolute() / "swarm.toml"
    if path.exists():
        kept = Manifest().changed(EARLIER_DEFAULTS | read_settings(path)).flat()
        wanted = with_full_paths(manifest).flat()
        for key, value in wanted.items():
            if key != "rounds" and kept[key] != value:
                raise InputError(
                    f"{path} holds another swarm, with {key} = {kept[key]!r}; choose another --out"
                )
    if swarm_file and path.exists() and path.samefile(swarm_file):
        reserve_names(folder, [RESULT_FILE, *names])
    else:
        reserve_names(folder, [path.name, RESULT_FILE, *names])
        write_manifest(path, manifest)
    return path
