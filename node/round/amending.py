"""Makes a trainer follow the founder's amendments. Its weights and its optimiser's moments are kept."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from dgrpo.node import entry_points
from dgrpo.node.errors import InputError
from dgrpo.node.policy.exact.coverage import uncovered_part
from dgrpo.node.policy.sampling.engines import TransformersSampler
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.lengths import longest_prompt

log = logging.getLogger(__name__)


def follow(trainer: Trainer, settings: Mapping[str, Any]) -> None:
    """Give the trainer its founding settings with these changed. No round may be open."""
    if settings == trainer.amended:
        return
    after = with_settings(trainer, settings)
    if after.manifest.sampling != trainer.manifest.sampling and trainer.defense_context:
        context = replace(trainer.defense_context, sampling=after.manifest.sampling)
        trainer.defenses = {name: entry_points.build("defense", name, context) for name in trainer.defenses}
    if type(after.sampler) is not type(trainer.sampler):
        log.warning("vLLM was started for shorter texts, so it is not used until this node starts again")
    trainer.manifest, trainer.sampler, trainer.amended = after.manifest, after.sampler, settings
    trainer.learner.resize(after.manifest.grpo, after.manifest.sampling.max_tokens)


def with_settings(trainer: Trainer, settings: Mapping[str, Any]) -> Trainer:
    """Return a copy that samples and scores by the founding settings with these changed. It cannot train."""
    other, manifest = copy(trainer), trainer.founding.changed(settings)
    other.manifest, other.amended = manifest, settings
    if manifest.sampling != trainer.manifest.sampling:
        require_room(trainer, manifest)
        sampler: Any = trainer.sampler
        if manifest.sampling.max_tokens > trainer.most_drafted:
            sampler = TransformersSampler(trainer.model, manifest.sampling, torch.float32)
        other.sampler = replace(sampler, sampling=manifest.sampling)
    return other


def require_room(trainer: Trainer, manifest: Manifest) -> None:
    """Raise InputError unless the model can read the longest prompt with the manifest's `max_tokens`."""
    model, max_tokens = trainer.model, manifest.sampling.max_tokens
    if max_tokens <= trainer.founding.sampling.max_tokens:
        return
    prompt_tokens = longest_prompt(
        trainer.dataset, trainer.task, max_tokens, model.encode_prompt, model.context_size
    )
    if model.context_size and prompt_tokens + max_tokens > model.context_size:
        raise InputError(
            f"sampling.max_tokens can be at most {model.context_size - prompt_tokens}, since the longest "
            f"prompt has {prompt_tokens} tokens and the model reads {model.context_size}"
        )
    if model.exact and (cause := uncovered_part(model.network, prompt_tokens + max_tokens)):
        raise InputError(f"sampling.max_tokens = {max_tokens} is too many: exact arithmetic lacks {cause}")
