"""The engines that a member may sample with. They give the same tokens, but for rounding."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch

from dgrpo.node.errors import InputError
from dgrpo.node.policy.drafting import Drafter, settled
from dgrpo.node.policy.model import Model, Tokens
from dgrpo.node.policy.sampler import Request, sample
from dgrpo.node.policy.settings import Engine, if_memory_runs_out
from dgrpo.node.swarm.training_settings import SamplingSettings

log = logging.getLogger(__name__)

# Rounding corrects fewer tokens than this, even in bfloat16.
SUSPECT_CORRECTIONS = 0.03


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[Tokens]: ...


@dataclass(frozen=True)
class TransformersSampler:
    model: Model
    sampling: SamplingSettings
    dtype: torch.dtype

    def sample(self, requests: Sequence[Request]) -> list[Tokens]:
        if self.dtype == torch.float32 or not requests:
            return sample(self.model, requests, self.sampling)
        with if_memory_runs_out("copying the model for the sampler", "use --precision float32"):
            return sample(self.model.rounded(self.dtype), requests, self.sampling)


@dataclass(frozen=True)
class DraftingSampler:
    model: Model
    sampling: SamplingSettings
    draft: Drafter
    # The largest margin to send, or None where nobody checks tokens.
    slack: float | None

    def sample(self, requests: Sequence[Request]) -> list[Tokens]:
        if not requests:
            return []
        if self.slack is None:
            return self.draft(requests, [self.sampling.max_tokens] * len(requests))
        with if_memory_runs_out("checking vLLM's drafts", self.model.memory.less("check_tokens")):
            completions, corrections = settled(self.model, self.draft, requests, self.sampling, self.slack)
        if corrections > max(1, SUSPECT_CORRECTIONS * sum(map(len, completions))):
            log.warning(
                "%d of vLLM's tokens had to be corrected; --engine transformers may be faster", corrections
            )
        return completions


def choose_engine(wanted: Engine | None, device: torch.device, *, embedded: bool) -> Engine:
    # An embedded model would have finished before vLLM had started.
    if wanted in (None, Engine.TRANSFORMERS) or (embedded and wanted == Engine.AUTO):
        return Engine.TRANSFORMERS
    installed = find_spec("vllm") is not None
    # vLLM takes the first GPU that it can see.
    first_gpu = device.type == "cuda" and not device.index
    if wanted != Engine.VLLM:
        return Engine.VLLM if installed and first_gpu else Engine.TRANSFORMERS
    if not installed:
        raise InputError(
            "--engine vllm: vLLM is not installed; run `deploy/setup vllm`, or install the extra `vllm`"
        )
    if not first_gpu and device.type != "cpu":
        raise InputError(
            f"--engine vllm cannot use {device}; use --device cuda, and choose with CUDA_VISIBLE_DEVICES"
        )
    return Engine.VLLM
