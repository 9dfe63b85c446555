"""Finds out, before a node takes part, whether its machine computes as the founder's did."""

import logging
import os
from dataclasses import replace

import torch

from dgrpo.node.config.local import Local
from dgrpo.node.errors import InputError
from dgrpo.node.policy.training.trial import trial_digest
from dgrpo.node.protocol.membership.genesis import MAX_THREADS, Genesis, Trial
from dgrpo.node.round.trainer import Trainer

log = logging.getLogger(__name__)


def arithmetic_of(trainer: Trainer) -> str:
    """Returns its name, and what that means for the other members' machines."""
    manifest = trainer.manifest
    if trainer.model.exact:
        return f"exact, with {trainer.model.exact.kernels.name} kernels, so any machine gets the same bits"
    if manifest.heterogeneous:
        return "native"
    if manifest.slack:
        return f"native, with a slack of {manifest.slack:g} for unlike machines"
    return "native with no slack, so every member needs like hardware, software and --threads"


def founding_trial(trainer: Trainer) -> Trial | None:
    """Return the trial for a founding record. Call it on the computing thread, with the base model."""
    if trainer.manifest.heterogeneous:
        return None
    threads = 0 if trainer.model.exact else min(torch.get_num_threads(), MAX_THREADS)
    return Trial(trial_digest(trainer.model, trainer.manifest), threads)


def with_founders_threads(local: Local, genesis: Genesis) -> Local:
    """Default to the founder's thread count, since it changes the bits in native arithmetic."""
    if local.threads or not (genesis.trial and genesis.trial.threads):
        return local
    # With slack, the same bits are not worth more threads than there are cores.
    most = (os.cpu_count() or 1) if genesis.manifest.slack else MAX_THREADS
    return replace(local, threads=min(genesis.trial.threads, most))


def difference(trainer: Trainer, genesis: Genesis) -> tuple[str, str] | None:
    """Returns how this machine fails the founder's trial, if it does, and the remedies."""
    if not (trial := genesis.trial) or trial_digest(trainer.model, trainer.founding) == trial.digest:
        return None
    if trainer.model.exact:
        return (
            "this machine does not reproduce the founder's trial of the model in exact arithmetic",
            "try DGRPO_KERNELS=plain, --device cpu or the founder's release of dgrpo, and report the fault",
        )
    threads = f"use --threads {trial.threads}, " if trial.threads not in (0, torch.get_num_threads()) else ""
    return (
        "this machine rounds differently from the founder's, and the swarm's arithmetic is native",
        f"{threads}use the founder's kind of --device, processor and torch, or have a member run "
        "`dgrpo-node fork`, best with --set arithmetic=exact or the slack that `calibrate` recommends",
    )


def require_likeness(trainer: Trainer, genesis: Genesis) -> None:
    """Raise InputError if this machine fails the founder's trial, unless the swarm has slack for that."""
    if not (found := difference(trainer, genesis)):
        return
    cause, remedies = found
    if genesis.manifest.slack:
        log.info("%s; its slack of %g has to cover that", cause, genesis.manifest.slack)
    elif trainer.model.exact:
        raise InputError(f"{cause}; {remedies}")
    else:
        raise InputError(f"{cause} with no slack, so this node would be evicted; {remedies}")
