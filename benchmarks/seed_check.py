"""What the seed check adds to one member's round, as a ratio within one run.

python benchmarks/seed_check.py --preset smol --set task.data=FILE
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import typer

from dgrpo.node.cli import options
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.batching import Pass
from dgrpo.node.round.checking import check
from dgrpo.node.round.contributing import contribute
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_round
from dgrpo.node.store.local import Local, published
from dgrpo.node.store.manifest_file import resolve_manifest
from dgrpo.node.swarm.deal import deal
from dgrpo.node.swarm.records import encode_contribution


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        # CPU time, so that other work on the machine counts for little.
        started = time.process_time()
        yield
        self.seconds[step] += time.process_time() - started


def play_round(trainer: Trainer, round_number: int, members: list[str], watch: Stopwatch) -> None:
    dealt = deal(trainer.manifest, round_number, len(trainer.dataset.training), members)
    with watch.timing("sample"):
        bodies = {member: encode_contribution(contribute(trainer, share)) for member, share in dealt.items()}
    with watch.timing("plain"):
        for member, share in dealt.items():
            check(replace(trainer, defenses={}), member, share, bodies[member])
    with watch.timing("seed"):
        verdicts = {member: check(trainer, member, share, bodies[member]) for member, share in dealt.items()}
    if any(verdict.refusal for verdict in verdicts.values()):
        raise SystemExit("an honest contribution was refused")
    with watch.timing("update"):
        apply_round(trainer, round_number, [Pass(dealt, verdicts, bodies)])


def main(
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    nodes: Annotated[int, typer.Option(min=1)] = 4,
    rounds: Annotated[int, typer.Option(min=1)] = 4,
) -> None:
    manifest = resolve_manifest(None, preset, options.flag_settings(assignments, "seed"))
    trainer = build_trainer(*published(manifest, Local(device="cpu", threads=1)))
    watch = Stopwatch()
    for round_number in range(1, rounds + 1):
        play_round(trainer, round_number, [f"member-{each}" for each in range(nodes)], watch)
    mean = {step: seconds / rounds for step, seconds in watch.seconds.items()}
    # A member samples its own share, but checks everyone's and runs the whole update.
    steps = {"sample": mean["sample"] / nodes, "shape_and_rewards": mean["plain"], "update": mean["update"]}
    added = mean["seed"] - mean["plain"]
    print(json.dumps({"seconds": steps | {"seed_check": added}, "overhead": added / sum(steps.values())}))


if __name__ == "__main__":
    typer.run(main)
