"""The seeded sampler. A completion depends on its prompt, seed and the weights, not on its batch.

Rows whose tokens are the same so far are computed as one, finished rows leave the batch, and only candidates
get noise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from dgrpo.node.errors import Halt
from dgrpo.node.policy.model.model import NOT_NUMBERS, Model, Tokens
from dgrpo.node.policy.model.prepacking import WORTH_STEPS, prepacked
from dgrpo.node.policy.model.settings import if_memory_runs_out
from dgrpo.node.policy.sampling.choice import choose
from dgrpo.node.policy.sampling.decoders import decoder_for
from dgrpo.node.policy.sampling.draws import draws_for
from dgrpo.node.swarm.training_settings import SamplingSettings

Item = TypeVar("Item")


@dataclass(frozen=True)
class Request:
    """Asks for the one completion that this prompt and seed give."""

    prompt: Tokens
    seed: int


class SampledTokens(NamedTuple):
    tokens: Tokens
    # For each token, if `sampling.logprobs` asks. NaN where an engine cannot say.
    logprobs: tuple[float, ...] = ()


# For each request, a completion of at most that many tokens.
Drafter = Callable[[Sequence[Request], Sequence[int]], list[SampledTokens]]


def sample(model: Model, requests: Sequence[Request], sampling: SamplingSettings) -> list[Tokens]:
    """Returns the tokens of the completions that `draw` gives."""
    return [each.tokens for each in draw(model, requests, sampling)]


def draw(model: Model, requests: Sequence[Request], sampling: SamplingSettings) -> list[SampledTokens]:
    """Returns each request's completion. It ends with its stop token, unless it reached `max_tokens`."""
    completions = []
    with if_memory_runs_out("sampling", model.memory.less("sampler_tokens")):
        worth_packing = model.prepacks and requests and sampling.max_tokens >= WORTH_STEPS
        decoding = prepacked(model) if worth_packing else model
        for some in in_batches(model, requests, sampling):
            completions += _sample_together(model, decoding, some, sampling)
    return completions


def in_batches(
    model: Model, requests: Sequence[Request], sampling: SamplingSettings
) -> list[Sequence[Request]]:
    """Splits the requests into batches that each fit the sampler's cache."""
    longest = max((len(request.prompt) for request in requests), default=0) + sampling.max_tokens
    rows = max(1, model.memory.sampler_tokens // longest)
    return [requests[start : start + rows] for start in range(0, len(requests), rows)]


@torch.inference_mode()
def _sample_together(
    model: Model, decoding: Model, requests: Sequence[Request], sampling: SamplingSettings
) -> list[SampledTokens]:
    """Samples one batch. Requests whose tokens are the same so far are one branch, computed once."""
    prompts = [request.prompt for request in requests]
    roots, branches = _distinct(prompts)
    decoder = decoder_for(decoding, roots, len(requests), sampling.max_tokens)
    completions: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    active = np.arange(len(requests))
    seeds = np.array([request.seed for request in requests])
    last_prompt_positions = np.array([len(prompt) - 1 for prompt in prompts])
    for step in range(sampling.max_tokens):
        if not model.exact and decoder.logits_RV.isnan().any():
            raise Halt(NOT_NUMBERS)
        positions = last_prompt_positions[active] + step
        # Once every row is a branch of its own, the branches are in the rows' order.
        logits_RV = decoder.logits_RV[branches] if len(decoder.logits_RV) < len(active) else decoder.logits_RV
        draws = draws_for(model, logits_RV, seeds[active], positions, sampling)
        chosen, near_ties = draws.choice()
        for place in np.flatnonzero(near_ties):
            # Rounding depends on the batch, so a pass over this row alone decides.
            row = active[place]
            chosen[place] = token_alone(
                model, (*prompts[row], *completions[row]), requests[row].seed, sampling
            )
        tokens = chosen.tolist()
        for row, token in zip(active.tolist(), tokens, strict=True):
            completions[row].append(token)
        if sampling.logprobs:
            for row, logprob in zip(active.tolist(), draws.logprobs(chosen).tolist(), strict=True):
                logprobs[row].append(logprob)
        going = [place for place, token in enumerate(tokens) if token not in model.stop_tokens]
        if not going or step + 1 == sampling.max_tokens:
            break
        active = active[going]
        grown, branches = _distinct([(branches[place], tokens[place]) for place in going])
        decoder.advance([parent for parent, _ in grown], [token for _, token in grown])
    return [
        SampledTokens(tuple(made), tuple(values)) for made, values in zip(completions, logprobs, strict=True)
    ]


@torch.inference_mode()
def token_alone(model: Model, text: Tokens, seed: int, sampling: SamplingSettings) -> int:
    """Returns the next token from a plain pass over this text alone, whose rounding no batch affects."""
    choice = choose(model.next_logits(text)[None], np.array([seed]), np.array([len(text) - 1]), sampling)
    return int(choice.tokens_R[0])


def _distinct(items: Sequence[Item]) -> tuple[list[Item], list[int]]:
    """Returns the distinct items, and each item's index among them."""
    places: dict[Item, int] = {}
    found = [places.setdefault(item, len(places)) for item in items]
    return list(places), found
