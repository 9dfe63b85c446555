"""Finds and loads a local judge's model."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.policy.model import Model
from dgrpo.node.policy.source import local_folder, named_folder

TINY_JUDGE = "tiny-judge"
TINY_JUDGE_FOLDER = Path(__file__).with_name("tiny")


def judge_folder(manifest_name: str, own_name: str | None) -> Path:
    """Only this machine's user may name a path: the manifest may be a peer's."""
    name = own_name or manifest_name
    if name == TINY_JUDGE:
        return TINY_JUDGE_FOLDER
    try:
        return (local_folder(own_name) if own_name else None) or named_folder(name)
    except InputError as error:
        hint = "" if own_name else "; name a folder with --judge-model, or an endpoint with --judge-url"
        raise InputError(f"{'--judge-model' if own_name else 'judge.model'}: {error}{hint}") from None


def load_judge_model(folder: Path, device: torch.device) -> Model:
    """In its stored dtype, unlike a policy: a judge is large, and members need not match its bits."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # A peer's manifest may have named this model, so it gets to run no code and no pickle.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load a judge from {folder}: {first_line(error)}") from None
    network, found = loaded
    if found["missing_keys"]:
        raise InputError(f"the judge in {folder} lacks weights, such as {min(found['missing_keys'])}")
    configured = network.generation_config.eos_token_id
    stops = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    stop_tokens = tuple(dict.fromkeys(token for token in stops if token is not None))
    if not stop_tokens:
        raise InputError(f"the judge in {folder} has no end-of-sequence token")
    # Decoding is for the manifest to set, not the model's folder.
    network.generation_config = GenerationConfig()
    return Model(network.to(device).eval(), tokenizer, stop_tokens)
