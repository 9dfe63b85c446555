"""The seeded sampler. A completion depends on its prompt, seed and the weights, not on its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dgrpo.node.errors import Halt
from dgrpo.node.policy.choice import choose
from dgrpo.node.policy.model import Model, Tokens
from dgrpo.node.swarm.manifest import SamplingSettings

# Bounds the cache's memory. It does not change the tokens.
DECODE_TOKENS = 32_768


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seed: int


def sample(model: Model, requests: Sequence[Request], sampling: SamplingSettings) -> list[Tokens]:
    """Each completion ends with its stop token, unless it reached `max_tokens`."""
    longest = max((len(request.prompt) for request in requests), default=0) + sampling.max_tokens
    rows = max(1, DECODE_TOKENS // longest)
    completions = []
    for start in range(0, len(requests), rows):
        completions += _sample_together(model, requests[start : start + rows], sampling)
    return completions


@torch.inference_mode()
def _sample_together(model: Model, requests: Sequence[Request], sampling: SamplingSettings) -> list[Tokens]:
    prompts = [request.prompt for request in requests]
    decoder: Decoder = (
        CachedDecoder(model, prompts) if model.decodes_together else PlainDecoder(model, prompts)
    )
    completions: list[list[int]] = [[] for _ in requests]
    active = np.arange(len(requests))
    seeds = np.array([request.seed for request in requests])
    last_prompt_positions = np.array([len(prompt) - 1 for prompt in prompts])
    for step in range(sampling.max_tokens):
        if decoder.logits_RV.isnan().any():
            raise Halt("the model's logits are not numbers; lower grpo.lr, or check model.name")
        positions = last_prompt_positions[active] + step
        tokens, near_ties = choose(decoder.logits_RV, seeds[active], positions, sampling)
        for place in np.flatnonzero(near_ties):
            # Rounding depends on the batch, so a pass over this row alone has the last word.
            row = active[place]
            alone = model.next_logits((*prompts[row], *completions[row]))
            tokens[place] = choose(alone[None], seeds[[row]], positions[[place]], sampling).tokens_R[0]
        for row, token in zip(active.tolist(), tokens.tolist(), strict=True):
            completions[row].append(token)
        going = [place for place, token in enumerate(tokens.tolist()) if token not in model.stop_tokens]
        if not going or step + 1 == sampling.max_tokens:
            break
        active = active[going]
        decoder.advance(going, tokens[going].tolist())
    return [tuple(completion) for completion in completions]


class Decoder(Protocol):
    logits_RV: Tensor

    def advance(self, kept_rows: list[int], tokens: list[int]) -> None: ...


class CachedDecoder:
    """Reads each distinct prompt once, and copies its cache to the rows that share it."""

    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        padded = [(0,) * (width - len(prompt)) + prompt for prompt in distinct]
        self._mask = model.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
        output = model.forward(
            model.tensor(padded),
            keep=1,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(-1) - 1).clamp(min=0),
            use_cache=True,
        )
        self._cache = output["cache" if "cache" in output else "past_key_values"]
        rows = [distinct[prompt] for prompt in prompts]
        self.logits_RV: Tensor = output.logits[rows, -1]
        self._select(rows)

    def advance(self, kept_rows: list[int], tokens: list[int]) -> None:
        if len(kept_rows) < len(self._mask):
            self._select(kept_rows)
        positions = self._mask.sum(-1, keepdim=True)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self.logits_RV = self._model.forward(
            self._model.tensor(tokens)[:, None],
            keep=1,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
        ).logits[:, -1]

    def _select(self, rows: list[int]) -> None:
        index = self._model.tensor(rows)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]


class PlainDecoder:
    """For architectures whose cache cannot be padded or copied: slow, and right for any of them."""

    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._read(list(prompts))

    def advance(self, kept_rows: list[int], tokens: list[int]) -> None:
        self._read([(*self._rows[row], token) for row, token in zip(kept_rows, tokens, strict=True)])

    def _read(self, rows: list[Tokens]) -> None:
        self._rows = rows
        logits = {row: self._model.next_logits(row) for row in dict.fromkeys(rows)}
        self.logits_RV = torch.stack([logits[row] for row in rows])
