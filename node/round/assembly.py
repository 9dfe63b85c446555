"""Builds a trainer from a published manifest and this machine's settings."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from dgrpo.node import entry_points
from dgrpo.node.config.local import Local, require_local_copies
from dgrpo.node.errors import InputError
from dgrpo.node.judging.loading import require_general_judge
from dgrpo.node.policy.exact.coverage import uncovered_part
from dgrpo.node.policy.exact.drafting import WindowedSampler
from dgrpo.node.policy.model.fitting import with_task
from dgrpo.node.policy.model.loading import can_run_native, choose_device, fall_back_to_native, load_model
from dgrpo.node.policy.model.replies import ReplyFormat
from dgrpo.node.policy.model.settings import Engine
from dgrpo.node.policy.model.source import EMBEDDED, local_folder, model_digests, named_folder
from dgrpo.node.policy.sampling.engines import (
    Sampler,
    TransformersSampler,
    choose_engine,
    has_room_for_drafts,
)
from dgrpo.node.policy.sampling.vllm_engine import VllmEngine
from dgrpo.node.policy.tolerance.corrected_drafts import DraftingSampler
from dgrpo.node.policy.training.learner import Learner
from dgrpo.node.policy.training.learners import learner_for
from dgrpo.node.policy.training.weighting import Weighting
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST, HELD_OUT_DIGEST
from dgrpo.node.round.code_versions import code_versions, require_same_code
from dgrpo.node.round.drills import NO_DRILLS, Attack, DefenseContext, require_suitable
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.local import Precision
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.dataset import Dataset, dataset_for
from dgrpo.node.tasks.function_task import build_task
from dgrpo.node.tasks.lengths import fitting_rows
from dgrpo.node.tasks.task import Task
from dgrpo.node.tasks.vocabulary import unknown_words_warning

log = logging.getLogger(__name__)

HALF = (Precision.FLOAT16, Precision.BFLOAT16)


def build_trainer(manifest: Manifest, local: Local, amended_tokens: int = 0) -> Trainer:
    """Load the task, data, model and defenses.

    Call it on the thread that will compute, since the thread count is set for the caller. The trainer's
    manifest has `arithmetic = "auto"` settled, so it is the one to found a swarm with. `amended_tokens` is
    what the founder has since made `sampling.max_tokens`, which vLLM must be started for.
    """
    require_local_copies(manifest, local)
    task = build_task(manifest.task, local.rewards)
    dataset = dataset_for(task, local.pinned(manifest.task), local.data, local.eval_data)
    name = local.model or manifest.model.name
    # More threads only slow an embedded model down, and its members then round alike.
    torch.set_num_threads(local.threads or (1 if name in EMBEDDED else torch.get_num_threads()))
    device = choose_device(local.device)
    if local.device == "auto" and not manifest.allows_exact and not can_run_native(device, manifest):
        log.info("native arithmetic does not repeat its bits on %s, so this node uses the CPU", device)
        device = torch.device("cpu")
    engine = choose_engine(local.engine, device, embedded=name in EMBEDDED)
    folder = model_folder(manifest, local)
    model = with_task(load_model(folder, device, manifest, local.memory), manifest, task, dataset.training)
    dataset, prompt_tokens = fitting_rows(dataset, task, manifest, model.encode_prompt, model.context_size)
    longest = prompt_tokens + manifest.sampling.max_tokens
    if model.exact and (cause := uncovered_part(model.network, longest)):
        fall_back_to_native(manifest, cause)
        model = load_model(folder, device, manifest.changed({"arithmetic": "native"}), local.memory)
        model = with_task(model, manifest, task, dataset.training)
    if manifest.arithmetic == "auto":
        # In a heterogeneous swarm, the other members' models may be covered.
        exact = model.exact or (manifest.heterogeneous and manifest.allows_exact)
        manifest = manifest.changed({"arithmetic": "exact" if exact else "native"})
    chosen = manifest.heterogeneous and local.defenses is not None
    defenses = local.defenses or () if chosen else manifest.defenses
    if "judge" in defenses and manifest.task.reward_functions and name not in EMBEDDED:
        require_general_judge(manifest.judge, local.judge)
    context = DefenseContext(
        model,
        manifest.sampling,
        manifest.slack,
        manifest.heterogeneous,
        manifest.judge,
        local.judge,
        manifest.length,
        any_rewards=bool(manifest.task.reward_functions),
    )
    if warning := unknown_words_warning(task, dataset.training, model.tokenizer):
        log.warning("%s", warning)
    # Where rho can only be 1, a claim's last digits would make the weights depend on who sampled.
    weighting = Weighting(0.0 if manifest.samples_exactly else manifest.grpo.tis, manifest.probe)
    learner = learner_for(
        model, manifest.grpo, manifest.sampling.temperature, manifest.sampling.max_tokens, weighting
    )
    added = max(0, amended_tokens - manifest.sampling.max_tokens)
    sampler = _sampler(manifest, local, engine, folder, learner, longest + added)
    return Trainer(
        manifest,
        task,
        dataset,
        model,
        learner,
        sampler,
        digests=model_digests(folder, model) | {DATA_DIGEST: dataset.digest},
        founding=manifest,
        most_drafted=manifest.sampling.max_tokens + added if engine == Engine.VLLM else math.inf,
        defense_context=context,
        code=code_versions(manifest, task),
        defenses={name: entry_points.build("defense", name, context) for name in defenses},
        attacks={
            name: entry_points.build("attack", name, manifest, task)
            for name in entry_points.installed("attack")
        },
    )


def without_long_rows(manifest: Manifest, local: Local, task: Task, dataset: Dataset) -> Dataset:
    """Return the rows as `build_trainer` numbers them under `task.max_prompt_tokens`. It loads the model."""
    model = load_model(model_folder(manifest, local), torch.device("cpu"), manifest, local.memory)
    model = with_task(model, manifest, task, dataset.training)
    return fitting_rows(dataset, task, manifest, model.encode_prompt, model.context_size)[0]


def model_folder(manifest: Manifest, local: Local) -> Path:
    """Return the folder of this machine's model, and download it if needed."""
    own = local_folder(local.model) if local.model else None
    name = local.model or manifest.model.name
    return own or named_folder(name, local.revisions.get(name))


def founding_digests_of(trainer: Trainer) -> dict[str, str]:
    """Return what a founding record holds of the model, data, held-out rows, reward files and plug-ins."""
    held_out = {HELD_OUT_DIGEST: trainer.dataset.eval_digest} if trainer.dataset.eval_digest else {}
    return {**trainer.digests, **trainer.code, **held_out}


def require_same_files(trainer: Trainer, founding_digests: Mapping[str, str]) -> None:
    """Raise unless this machine's model, data, reward files and plug-ins are the founder's."""
    require_same_digests(trainer.manifest, trainer.digests, founding_digests)
    require_same_code(trainer.code, founding_digests)


def require_same_digests(manifest: Manifest, own: Mapping[str, str], founding: Mapping[str, str]) -> None:
    """Raise unless the files that have been loaded here, whose digests are `own`, are the founder's."""
    shared = [name for name in own if name == DATA_DIGEST or not manifest.heterogeneous]
    differing = [name for name in shared if founding.get(name) != own[name]]
    if differing:
        flags = dict.fromkeys("--data" if name == DATA_DIGEST else "--model" for name in differing)
        raise InputError(
            f"your {' and '.join(differing)} {'differs' if len(differing) == 1 else 'differ'} from the "
            f"swarm's; get the founder's copy and name it with {' and '.join(flags)}"
        )


def attack_to_run(trainer: Trainer, name: str | None) -> Attack | None:
    """Return the attack of this name, if one is named. Raise if it cannot run in this swarm."""
    if name is None:
        return None
    if not trainer.manifest.drills:
        raise InputError(NO_DRILLS)
    entry_points.require("attack", name)
    # A payload is only a part of a reply.
    attack, model = trainer.attacks[name], replace(trainer.model, replies=ReplyFormat())
    require_suitable(name, attack)
    read_back = model.decode_completion(
        model.encode_completion(attack.payload, trainer.manifest.sampling.max_tokens)
    )
    if "".join(read_back.split()) != "".join(attack.payload.split()):
        raise InputError(
            f"this model's tokenizer cannot write the payload {attack.payload!r}; it gives {read_back!r}"
        )
    return attack


def _sampler(
    manifest: Manifest, local: Local, engine: Engine, folder: Path, learner: Learner, longest: int
) -> Sampler:
    model, sampling = learner.model, manifest.sampling
    precision = local.precision or Precision(sampling.precision)
    # Half of the slack is left for the drift between members.
    own_slack = manifest.slack / 2 if manifest.defenses and not manifest.heterogeneous else None
    if (
        engine == Engine.VLLM
        and local.engine != Engine.VLLM
        and model.exact
        and not has_room_for_drafts(model)
    ):
        log.info("this GPU has no room for vLLM beside the exact model, which will sample by itself")
    elif engine == Engine.VLLM:
        # Its drafts are corrected, so on a GPU it can save memory whatever the slack.
        halved = model.network.device.type == "cuda" and precision not in HALF and not local.precision
        dtype = torch.float16 if halved else getattr(torch, precision)
        # With room to spare, since `longest` is from a sample of the rows.
        room = min(2 * longest, model.context_size or 2 * longest)
        try:
            vllm = VllmEngine(folder, learner, manifest, dtype, room)
        except InputError as error:
            if local.engine == Engine.VLLM:
                raise
            log.warning("%s", error)
        else:
            if model.exact:
                return WindowedSampler(model, sampling, vllm.draft)
            return DraftingSampler(model, sampling, vllm.draft, own_slack)
    if model.exact:
        if local.precision in HALF:
            log.info("in exact arithmetic, a precision of %s is only for vLLM's drafts", precision)
        return TransformersSampler(model, sampling, torch.float32)
    if precision in HALF and manifest.checks_seeds and not manifest.slack:
        raise InputError(
            f"this swarm has slack = 0, so it would evict a member that samples in {precision}; "
            "use --precision float32, or found one with the slack that `calibrate` recommends"
        )
    sampler = TransformersSampler(model, sampling, getattr(torch, precision))
    if precision in HALF and own_slack is not None:
        # The slack may have been chosen for another precision or device, and covers no flipped router.
        return DraftingSampler(model, sampling, sampler.draft, own_slack)
    return sampler
