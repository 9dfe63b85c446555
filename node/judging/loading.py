"""Finds and loads a local judge's model."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from dgrpo.node.errors import InputError
from dgrpo.node.judging.widening import widen_products
from dgrpo.node.models import MODELS_FOLDER
from dgrpo.node.policy.model.loading import read_model
from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.model.source import local_folder, named_folder
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.drill_settings import JudgeSettings

TINY_JUDGE = "tiny-judge"
TINY_JUDGE_FOLDER = MODELS_FOLDER / "tiny-judge"


def judge_folder(manifest_name: str, own_name: str | None) -> Path:
    """Return the judge's model folder. Only `own_name` may be a path, since the manifest may be a peer's."""
    name = own_name or manifest_name
    if name == TINY_JUDGE:
        return TINY_JUDGE_FOLDER
    try:
        return (local_folder(own_name) if own_name else None) or named_folder(name)
    except InputError as error:
        hint = (
            "" if own_name else "; name a folder with --judge model=PATH, or an endpoint with --judge url=URL"
        )
        raise InputError(f"{'--judge model' if own_name else 'judge.model'}: {error}{hint}") from None


def require_general_judge(settings: JudgeSettings, local: LocalJudge) -> None:
    """Raise InputError if the judge is the embedded one, which would reject whatever it cannot read."""
    if local.url is None and (local.model or settings.model) == TINY_JUDGE:
        raise InputError(
            f"{TINY_JUDGE} knows only the embedded model's sums; "
            "name a judge for your task with --set judge.model=NAME or --judge url=URL"
        )


def load_judge_model(folder: Path, device: torch.device) -> Model:
    """Load the model in its stored dtype, since a judge is large and members need not match its bits."""
    model = read_model(folder, device, "auto")
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        widen_products(model.network)
    # Decoding is for the manifest to set, not the model's folder.
    model.network.generation_config = GenerationConfig()
    if not model.template:
        return model
    return replace(model, adapted_template=model.template.taking_system_turns(if_dropped=False).source)
