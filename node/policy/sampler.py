"""The seeded sampler. A completion depends on its prompt, seed and the weights, not on its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from dgrpo.node.errors import Halt
from dgrpo.node.policy.choice import choose
from dgrpo.node.policy.model import NOT_NUMBERS, Model, Tokens
from dgrpo.node.swarm.manifest import SamplingSettings

# Bounds the cache's memory. It does not change the tokens.
DECODE_TOKENS = 32_768

Item = TypeVar("Item")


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
    """Requests whose tokens are the same so far share one branch, which is computed once."""
    prompts = [request.prompt for request in requests]
    roots, branches = _distinct(prompts)
    decoder = decoder_for(model, roots)
    completions: list[list[int]] = [[] for _ in requests]
    active = np.arange(len(requests))
    seeds = np.array([request.seed for request in requests])
    last_prompt_positions = np.array([len(prompt) - 1 for prompt in prompts])
    for step in range(sampling.max_tokens):
        if decoder.logits_RV.isnan().any():
            raise Halt(NOT_NUMBERS)
        positions = last_prompt_positions[active] + step
        chosen, near_ties = choose(decoder.logits_RV[branches], seeds[active], positions, sampling)
        for place in np.flatnonzero(near_ties):
            # Rounding depends on the batch, so a pass over this row alone has the last word.
            row = active[place]
            alone = model.next_logits((*prompts[row], *completions[row]))
            chosen[place] = choose(alone[None], seeds[[row]], positions[[place]], sampling).tokens_R[0]
        tokens = chosen.tolist()
        for row, token in zip(active.tolist(), tokens, strict=True):
            completions[row].append(token)
        going = [place for place, token in enumerate(tokens) if token not in model.stop_tokens]
        if not going or step + 1 == sampling.max_tokens:
            break
        active = active[going]
        grown, branches = _distinct([(branches[place], tokens[place]) for place in going])
        decoder.advance([parent for parent, _ in grown], [token for _, token in grown])
    return [tuple(completion) for completion in completions]


def _distinct(items: Sequence[Item]) -> tuple[list[Item], list[int]]:
    """The distinct items, and where each item is among them."""
    places: dict[Item, int] = {}
    found = [places.setdefault(item, len(places)) for item in items]
    return list(places), found


class Decoder(Protocol):
    # For each branch's next token.
    logits_RV: Tensor

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """The new branches are these old ones, each with a token added."""


def decoder_for(model: Model, prompts: Sequence[Tokens]) -> Decoder:
    return CachedDecoder(model, prompts) if model.decodes_together else PlainDecoder(model, prompts)


class CachedDecoder:
    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        width = max(map(len, prompts))
        self._mask = model.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        output = model.forward(
            model.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]),
            keep=1,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(-1) - 1).clamp(min=0),
            use_cache=True,
        )
        self._cache = output["cache" if "cache" in output else "past_key_values"]
        self.logits_RV: Tensor = output.logits[:, -1]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        if parents != list(range(len(self._mask))):
            index = self._model.tensor(parents)
            self._cache.reorder_cache(index)
            self._mask = self._mask[index]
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


class PlainDecoder:
    """For architectures whose cache cannot be padded or copied: slow, and right for any of them."""

    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._read(list(prompts))

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        self._read([(*self._branches[parent], token) for parent, token in zip(parents, tokens, strict=True)])

    def _read(self, branches: list[Tokens]) -> None:
        self._branches = branches
        self.logits_RV = torch.stack([self._model.next_logits(branch) for branch in branches])
