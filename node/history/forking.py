"""Founds a new swarm on the weights of a round in another's home."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dgrpo.node import entry_points
from dgrpo.node.config.local import Local, published
from dgrpo.node.config.manifest_file import FUNCTIONS
from dgrpo.node.config.named_rewards import to_remember
from dgrpo.node.errors import InputError
from dgrpo.node.history.rounds import History
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST, Origin, Trial, make_genesis
from dgrpo.node.protocol.messages.blobs import ORIGIN
from dgrpo.node.round.assembly import build_trainer, founding_digests_of
from dgrpo.node.round.likeness import arithmetic_of, founding_trial
from dgrpo.node.round.revisions import pin_revisions
from dgrpo.node.store.blob_store import blob_of
from dgrpo.node.store.files import make_folder
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.weights_file import write_weights
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import NOT_NATIVE, Manifest
from dgrpo.node.swarm.task_settings import AUTO, TaskSettings
from dgrpo.node.tasks.forms import form_of
from dgrpo.node.tasks.reward_files import RewardFile, function_names, holds_functions

log = logging.getLogger(__name__)

FILES = {"task.data": "data", "task.eval_data": "eval_data"}
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def found_fork(
    history: History,
    new: Home,
    round_number: int | None,
    settings: Mapping[str, Any],
    local: Local,
    rewards: tuple[RewardFile, ...] = (),
) -> Origin:
    """Founds a swarm in the home `new` on a round's weights, by default the last. Returns its origin."""
    genesis, old = history.genesis, history.remembered
    wanted = history.last if round_number is None else round_number
    history.require(wanted)
    if history.is_past_halt(wanted):
        raise InputError(
            f"--round {wanted}: the swarm halted on an alarm, and its last good round is {history.halted_at}"
        )
    local = local.with_revisions_of(genesis)
    # Nothing is sampled here.
    latest = history.manifest_of(wanted + 1)
    manifest, new_local = _changed(latest, wanted, settings, replace(local, engine=None), rewards)
    local = with_reward_copies(genesis.manifest, local, rewards)
    # A data set that is named again is taken as it is now.
    named = {manifest.flat()[key] for key in FILES if key in settings}
    kept = {name: commit for name, commit in local.revisions.items() if name not in named}
    new_local = pin_revisions(manifest, replace(new_local, revisions=kept))
    # First, so that a bad setting or file is named before the slow part.
    manifest, digests, code, trial = _founding(manifest, new_local)
    if digests[DATA_DIGEST] == genesis.digests.get(DATA_DIGEST):
        # Where old rounds have to be trained again, this copy of their rows will do.
        local = replace(local, data=new_local.data)
    elif genesis.digests and not any(key.startswith("task.") for key in settings):
        log.warning("the rows have changed since the old swarm began, and the fork trains on the new ones")
    if changed := [name for name, own in code.items() if genesis.digests.get(name, own) != own]:
        log.warning("the %s has changed since the old swarm began, and the fork has the new one", changed[0])
    weights = history.weights_at(wanted, local, or_stored=round_number is None)
    key = new.ensure_key(Key.generate())
    new.remember(
        **{name: getattr(new_local, name) for name in ("data", "eval_data", "model", "threads", "judge")},
        rewards=to_remember(new_local.rewards),
        revisions=dict(new_local.revisions),
        precision=old.precision,
        engine=old.engine,
        memory=old.memory,
        retention=old.retention,
        listen=_listen(old),
        # Announced addresses name the old home's port.
        reach=old.reach.model_copy(update={"announce": ()}),
    )
    make_folder(new.weights_folder)
    write_weights(new.weights_folder / ORIGIN, weights.learner.weights())
    origin = Origin(history.swarm, weights.round, blob_of(new.weights_folder / ORIGIN))
    founded = make_genesis(manifest, key.peer_id, digests, origin, trial, new_local.revisions)
    with open_ledger(new.ledger_file) as ledger:
        ledger.found(founded)
    new.keep_genesis(founded)
    return origin


def _listen(old: Remembered) -> list[str]:
    """Returns the old node's addresses with a free port, since that node may still be running."""
    if not old.listen:
        log.warning("the old home does not say where it listened, so the fork needs --listen to be reached")
        return [LOOPBACK]
    return list(dict.fromkeys(re.sub(r"/(tcp|udp)/\d+", r"/\1/0", each) for each in old.listen))


def _founding(
    manifest: Manifest, local: Local
) -> tuple[Manifest, Mapping[str, str], Mapping[str, str], Trial | None]:
    """Loads the model, and returns the settled manifest, digests, code and trial of a founding record."""
    trainer = build_trainer(manifest, local)
    log.info("the fork's arithmetic is %s", arithmetic_of(trainer))
    return trainer.manifest, founding_digests_of(trainer), trainer.code, founding_trial(trainer)


def _changed(
    manifest: Manifest,
    round_number: int,
    settings: Mapping[str, Any],
    local: Local,
    rewards: tuple[RewardFile, ...],
) -> tuple[Manifest, Local]:
    """Returns the fork's manifest and local settings: the old ones, with what a fork needs and `settings`."""
    # Rounds count from 1 again, so the same seed would deal the same prompts. The others may never come.
    fresh: dict[str, Any] = {"seed": (manifest.seed + round_number) % 2**63, "min_members": 1}
    if manifest.admission == "allowlist" and "allowlist" not in settings:
        # Members come with new homes, and so with keys that the old list lacks.
        fresh |= {"admission": "invite", "allowlist": []}
    if settings.get("arithmetic") == "exact":
        fresh |= NOT_NATIVE
    elif any(settings.get(key, value) != value for key, value in NOT_NATIVE.items()):
        fresh |= {"arithmetic": "native"}
    manifest, local = with_settings(manifest, local, fresh | dict(settings), rewards)
    for name in manifest.defenses:
        entry_points.require("defense", name)
    return manifest, local


def with_settings(
    manifest: Manifest, local: Local, settings: Mapping[str, Any], rewards: tuple[RewardFile, ...] = ()
) -> tuple[Manifest, Local]:
    """Returns a published manifest and its local files, changed by the user's `settings`.

    Only values in `settings` are taken as paths, never the manifest's own.
    """
    files = {key: settings[key] for key in FILES if key in settings}
    labelled, found = published(Manifest().changed(files), Local())
    settings = {**_reward_settings(manifest.task, settings, rewards), **settings}
    manifest = manifest.changed({**settings, **{key: labelled.flat()[key] for key in files}})
    local = replace(local, rewards=rewards or (local.rewards if manifest.task.reward_functions else ()))
    return manifest, replace(local, **{FILES[key]: getattr(found, FILES[key]) for key in files})


def with_reward_copies(manifest: Manifest, local: Local, rewards: tuple[RewardFile, ...]) -> Local:
    """Returns `local` with these files if they hold the manifest's functions, to train old rounds with."""
    current = manifest.task.reward_functions
    return replace(local, rewards=rewards) if holds_functions(rewards, current) else local


def _reward_settings(
    task: TaskSettings, settings: Mapping[str, Any], rewards: tuple[RewardFile, ...]
) -> dict[str, Any]:
    """Returns the settings that go with other reward functions than the task's."""
    current = task.reward_functions
    names = settings.get(FUNCTIONS, current)
    if rewards and FUNCTIONS not in settings:
        names = function_names(rewards, current)
    if names == current:
        return {}
    # The model has learned to answer this prompt.
    keeps_form = not current and task.form == "whole" and task.instruction == AUTO
    instruction = {"task.instruction": form_of(task).instruction} if keeps_form else {}
    return {FUNCTIONS: names, "task.reward_weights": [], **instruction}
