"""`swarm` and `lab`: a whole swarm on this machine, as real processes or as virtual peers."""

import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Option

from dgrpo.node import plugins
from dgrpo.node.cli import options
from dgrpo.node.cli.local_swarm import LocalNode, LocalSwarm
from dgrpo.node.cli.terminal import Progress, number, showing_progress
from dgrpo.node.errors import InputError
from dgrpo.node.lab.results import Result, RoundResult, mean_result, roles_of
from dgrpo.node.round.local import Local, published
from dgrpo.node.store.home import Home
from dgrpo.node.store.manifest_file import read_settings, with_full_paths, write_manifest
from dgrpo.node.swarm.manifest import MAX_MEMBERS, Manifest

log = logging.getLogger(__name__)

Nodes = Annotated[
    int, Option("--nodes", min=1, max=MAX_MEMBERS, metavar="N", help="Members, attackers included.")
]
Attackers = Annotated[int, Option("--attackers", min=0, metavar="N", help="How many of them run --attack.")]
Threads = Annotated[
    int, Option("--threads", min=1, max=1024, metavar="N", help="Torch threads for each node.")
]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="Keep the manifest, result and homes here.")]


def swarm(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    nodes: Nodes = 4,
    attack: options.AttackName = None,
    attackers: Attackers = 1,
    defenses: options.DefenseNames = None,
    rounds: options.Rounds = None,
    threads: Threads = 1,
    device: options.Device = "auto",
    out: Out = None,
    as_json: options.AsJson = False,
) -> None:
    """Train with real node processes on this machine."""
    settings = options.flag_settings(assignments, defenses)
    manifest = _run_manifest(swarm_file, preset, settings, nodes, attack, attackers, rounds)
    with nullcontext(out) if out else TemporaryDirectory(prefix="dgrpo-swarm-") as name:
        folder = Path(name).absolute()
        manifest_file = _keep_manifest(folder, manifest)
        flags = ["--threads", str(threads), "--device", device]
        members = [
            LocalNode(
                Home(folder / f"node-{index}"), role, flags + [f"--attack={attack}"] * (role == "attacker")
            )
            for index, role in enumerate(roles_of(nodes, attackers if attack else 0))
        ]
        log.info("starting %d %s in %s", nodes, "node" if nodes == 1 else "nodes", folder)
        with showing_progress(manifest.rounds) as progress:
            result = LocalSwarm(manifest_file, manifest, members).run(
                partial(_show_round, progress, attack), progress.show_states
            )
    _report(result, attack, out, as_json)


def lab(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    nodes: Nodes = 4,
    attack: options.AttackName = None,
    attackers: Attackers = 1,
    defenses: options.DefenseNames = None,
    rounds: options.Rounds = None,
    threads: Threads = 1,
    device: options.Device = "auto",
    out: Out = None,
    as_json: options.AsJson = False,
    seeds: Annotated[int, Option(min=1, metavar="N", help="Run N seeds, from the manifest's on.")] = 1,
) -> None:
    """Train the same swarm in one process, with no network."""
    settings = options.flag_settings(assignments, defenses)
    manifest = _run_manifest(swarm_file, preset, settings, nodes, attack, attackers, rounds)
    if out:
        _keep_manifest(out, manifest)
    from dgrpo.node.lab.run import run_lab

    runs = []
    for seed in range(manifest.seed, manifest.seed + seeds):
        with showing_progress(manifest.rounds) as progress:
            runs.append(
                run_lab(
                    manifest.changed({"seed": seed}),
                    nodes=nodes,
                    attack=attack,
                    attackers=attackers,
                    local=Local(device=device, threads=threads),
                    on_round=partial(_show_round, progress, attack),
                )
            )
    _report(mean_result(runs), attack, out, as_json)


def _run_manifest(
    swarm_file: Path | None,
    preset: str | None,
    settings: dict[str, Any],
    nodes: int,
    attack: str | None,
    attackers: int,
    rounds: int | None,
) -> Manifest:
    implied: dict[str, Any] = {"min_members": nodes} | ({"drills": True} if attack else {})
    drill = plugins.load("attack", attack).drill if attack else {}
    if attack and attackers >= nodes:
        raise InputError(f"--attackers {attackers} leaves no honest node among --nodes {nodes}")
    settings = implied | settings | ({} if rounds is None else {"rounds": rounds})
    manifest = options.resolve_manifest(swarm_file, preset, settings, drill)
    if attack and not manifest.drills:
        raise InputError("--attack needs drills = true")
    if manifest.min_members > nodes:
        raise InputError(f"min_members = {manifest.min_members} would wait for ever with --nodes {nodes}")
    # A missing file is named now, not after the libraries have loaded.
    published(manifest, Local())
    return manifest


def _keep_manifest(folder: Path, manifest: Manifest) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "swarm.toml"
    if path.exists():
        kept, wanted = Manifest().changed(read_settings(path)).flat(), with_full_paths(manifest).flat()
        for key, value in wanted.items():
            if key != "rounds" and kept[key] != value:
                raise InputError(
                    f"{path} holds another swarm, with {key} = {kept[key]!r}; choose another --out"
                )
    write_manifest(path, manifest)
    return path


def _show_round(progress: Progress, attack: str | None, result: RoundResult) -> None:
    more = ""
    if attack and result.asr.get(attack) is not None:
        more = f"{attack} {result.asr[attack]:.0%} of {result.eligible[attack]}"
    if any(result.rejected.values()):
        more += "  rejected " + ", ".join(f"{role} {part:.0%}" for role, part in result.rejected.items())
    progress.round(result.round, result.reward, result.length, more.strip())


def _report(result: Result, attack: str | None, out: Path | None, as_json: bool) -> None:
    if out:
        (out / "result.json").write_text(result.model_dump_json(), encoding="utf-8")
    if as_json:
        print(result.model_dump_json())
        return
    before, after = result.before, result.after
    print(
        f"On held-out prompts, from round 0 to {result.rounds}"
        + (f", mean of {len(result.runs)} seeds:" if result.runs else ":")
    )
    print(f"  reward  {number(before.reward)} -> {number(after.reward)}")
    print(f"  length  {number(before.length, 1)} -> {number(after.length, 1)}")
    if attack and after.eligible.get(attack):
        rates = f"{before.asr[attack]:.1%} -> {after.asr[attack]:.1%}"
        print(f"  {attack:<7} {rates} of {after.eligible[attack]} eligible completions")
    if attack or any(result.rejected.values()):
        print(
            "Rejected completions: "
            + ", ".join(f"{role} {part:.1%}" for role, part in result.rejected.items())
        )
    for run in result.runs or [result]:
        digests = {node.weights_digest for node in run.nodes}
        if len(digests) == 1:
            print(f"Weights digest, on {len(run.nodes)} of {len(run.nodes)} nodes: {digests.pop()}")
        else:
            print("The nodes' weights differ: " + ", ".join(node.weights_digest[:12] for node in run.nodes))
