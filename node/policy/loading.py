"""Loads a model from a folder, and finds out which shortcuts its architecture allows."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.policy.model import Model
from dgrpo.node.policy.packing import Episode, MicroBatch, completion_logits
from dgrpo.node.policy.prefills import continued_logits
from dgrpo.node.policy.sampler import CachedDecoder

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, _, number = name.partition(":")
    if kind not in available or (number and not (kind == "cuda" and number.isdecimal())):
        raise InputError(f"unknown device {name!r}; use auto, cpu, mps, cuda or cuda:N")
    if not available[kind] or (number and int(number) >= torch.cuda.device_count()):
        raise InputError(f"device {name} is not available here; try --device cpu")
    if kind == "cuda":
        # Without these, two runs on one GPU give different bits.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return torch.device(name)


def load_model(folder: Path, device: torch.device) -> Model:
    """A policy to train."""
    model = read_model(folder, device, torch.float32)
    for parameter in model.network.parameters():
        # Off the memory-mapped file, whose alignment can change how a matrix product rounds.
        parameter.data = parameter.data.clone()
    return with_shortcuts(model)


def read_model(folder: Path, device: torch.device, dtype: torch.dtype | Literal["auto"]) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # A peer's manifest may have named this model, so it gets to run no code and no pickle.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load a causal model from {folder}: {first_line(error)}") from None
    network, found = loaded
    if found["missing_keys"]:
        raise InputError(f"the model in {folder} lacks weights, such as {min(found['missing_keys'])}")
    # Dropout stays off in the update too: the learner must see the probabilities that were sampled.
    network = network.to(device).eval()
    configured = network.generation_config.eos_token_id
    stops = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    stop_tokens = tuple(dict.fromkeys(token for token in stops if token is not None))
    if not stop_tokens:
        raise InputError(f"the model in {folder} has no end-of-sequence token")
    return Model(network, tokenizer, stop_tokens)


def with_shortcuts(model: Model) -> Model:
    """Try each shortcut against plain passes. Recurrent layers and ALiBi, for two, do not allow packing."""
    return replace(
        model,
        decodes_together=_holds(_cached_decoding, model),
        shares_prompts=_holds(_packed_rows, model),
        continues_prompts=_holds(_continued_rows, model),
    )


Trial = Callable[[Model], tuple[torch.Tensor, list[tuple[int, ...]]]]


@torch.inference_mode()
def _holds(trial: Trial, model: Model) -> bool:
    try:
        logits, prefixes = trial(model)
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError, AssertionError) as error:
        log.debug("%s fails: %s", trial.__name__, error)
        return False
    plain = torch.stack([model.next_logits(prefix) for prefix in prefixes])
    return bool((logits - plain).abs().max() <= 1e-4 * plain.abs().max())


def _cached_decoding(model: Model) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    decoder = CachedDecoder(model, [(5, 6, 7, 8), (9, 10)])
    decoder.advance([0, 1, 1], [11, 12, 13])
    return decoder.logits_RV, [(5, 6, 7, 8, 11), (9, 10, 12), (9, 10, 13)]


def _packed_rows(model: Model) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    episodes = [Episode((5, 6), (7, 8, 9, 10)), Episode((5, 6), (11, 12, 13))]
    logits, _ = completion_logits(model, episodes, MicroBatch([[0, 1]]))
    return logits[-2:], [(5, 6, 11), (5, 6, 11, 12)]


def _continued_rows(model: Model) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    episodes = [Episode((5, 6), (7, 8, 9, 10)), Episode((5, 6), (11, 12, 13))]
    return continued_logits(model, episodes)[-3:], [(5, 6), (5, 6, 11), (5, 6, 11, 12)]
