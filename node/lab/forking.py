"""Founds a new swarm on the weights that a home's ledger leads to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dgrpo.node import plugins
from dgrpo.node.errors import InputError
from dgrpo.node.lab.replay import stored_pass
from dgrpo.node.round.assembly import build_trainer, require_same_files
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.round.resuming import recall_evidence, resume, stored_weights
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_round
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import Ledger, open_ledger
from dgrpo.node.store.local import Local, published
from dgrpo.node.store.shelf import ORIGIN, blob_of
from dgrpo.node.store.weights_file import write_weights
from dgrpo.node.swarm.genesis import Genesis, Origin, make_genesis
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import Manifest

_FILES = {"task.data": "data", "task.eval_data": "eval_data"}


def found_fork(
    home: Home, new: Home, round_number: int | None, settings: Mapping[str, Any], local: Local
) -> Origin:
    # Nothing is sampled here.
    local = replace(local, engine=None)
    with open_ledger(home.ledger_file, writable=False) as ledger:
        genesis = ledger.genesis()
        if genesis is None:
            raise InputError(
                f"the node in {home.folder} has not entered a swarm, so there is nothing to fork"
            )
        held = _forkable(home, ledger, genesis)
        round_number = held[-1] if round_number is None else round_number
        if round_number not in held:
            raise InputError(
                f"--round {round_number}: this home has rounds {held[0]} to {held[-1]}"
                + ("; --keep-rounds and --keep-snapshots decide how far back that goes" if held[0] else "")
            )
        manifest, new_local = _changed(genesis.manifest, round_number, settings, local)
        # First, so that a bad setting or file is named before the slow part.
        digests = build_trainer(manifest, new_local).digests
        trainer = _trained_to(home, ledger, genesis, range(held.start, round_number + 1), local)
    new.shelf_folder.mkdir(mode=0o700, exist_ok=True)
    write_weights(new.shelf_folder / ORIGIN, trainer.learner.weights())
    origin = Origin(genesis.swarm, round_number, blob_of(new.shelf_folder / ORIGIN))
    old = home.remembered()
    new.remember(
        **{name: getattr(new_local, name) for name in ("data", "eval_data", "model", "threads", "judge")},
        precision=old.precision,
        engine=old.engine,
        memory=old.memory,
        retention=old.retention,
        # Announced addresses name the old home's port.
        reach=old.reach.model_copy(update={"announce": ()}),
    )
    with open_ledger(new.ledger_file) as ledger:
        ledger.found(make_genesis(manifest, new.ensure_key(Key.generate()).peer_id, digests, origin))
    return origin


def _forkable(home: Home, ledger: Ledger, genesis: Genesis) -> range:
    end, first = max(1, ledger.chain(genesis).height.round), ledger.first_round()
    if not first:
        return range(end)
    stored = [at for at, _ in stored_weights(home, ledger.landmarks()) if first - 1 <= at < end]
    if not stored:
        raise InputError(f"{home.folder} has no weights from which its pruned ledger leads on")
    return range(min(stored), end)


def _changed(
    manifest: Manifest, round_number: int, settings: Mapping[str, Any], local: Local
) -> tuple[Manifest, Local]:
    # Rounds count from 1 again, so the same seed would deal the same prompts. The others may never come.
    fresh = {"seed": (manifest.seed + round_number) % 2**63, "min_members": 1}
    files = {key: settings[key] for key in _FILES if key in settings}
    labelled, found = published(Manifest().changed(files), Local())
    manifest = manifest.changed({**fresh, **settings, **{key: labelled.flat()[key] for key in files}})
    for name in manifest.defenses:
        plugins.require("defense", name)
    return manifest, replace(local, **{_FILES[key]: getattr(found, _FILES[key]) for key in files})


def _trained_to(home: Home, ledger: Ledger, genesis: Genesis, rounds: range, local: Local) -> Trainer:
    trainer = build_trainer(genesis.manifest, local)
    require_same_files(trainer, genesis.digests)
    reached, passes = resume(trainer, home, genesis, rounds, ledger.landmarks()), []
    for summary in map(RoundSummary.model_validate_json, ledger.summaries()):
        if summary.round <= reached:
            recall_evidence(trainer, summary)
    for chain, commit, following in ledger.history(genesis, since=reached + 1):
        if chain.height.round >= rounds.stop:
            break
        passes.append(stored_pass(trainer, home, chain, commit))
        if not following.refill:
            apply_round(trainer, chain.height.round, passes)
            passes = []
    return trainer
