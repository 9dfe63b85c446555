"""Logits for checking. Every contribution to a round has the same prompts, so long ones are read once."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dgrpo.node.errors import Halt
from dgrpo.node.policy.model import NOT_NUMBERS, Model, Prefill, Tokens
from dgrpo.node.policy.packing import Episode, completion_logits, continuation_mask, pack

# These bound memory, and change no verdict.
PASS_TOKENS = 2048
KEPT_TOKENS = 16_384
# A shorter prompt costs less to read again than a pass of its own does.
LONG_PROMPT = 64


def scoring_logits(model: Model, episodes: Sequence[Episode]) -> Iterator[tuple[list[int], Tensor]]:
    """For each pass, the episodes in it and the logits that predict their tokens, [T, V]."""
    # A mask of our own is right only within the attention window, so such a model keeps its own.
    keeps = model.continues_prompts and not model.attention_window
    for micro in pack(model, episodes, PASS_TOKENS):
        if keeps and all(len(episodes[row[0]].prompt) >= LONG_PROMPT for row in micro.rows):
            passes = ((row, continued_logits(model, [episodes[at] for at in row])) for row in micro.rows)
        else:
            passes = ((each.order, completion_logits(model, episodes, each)[0]) for each in [micro])
        for order, logits_TV in passes:
            if logits_TV.sum().isnan():
                raise Halt(NOT_NUMBERS)
            yield order, logits_TV


def continued_logits(model: Model, episodes: Sequence[Episode]) -> Tensor:
    """Completions of one prompt, packed into a row that starts from the prompt's cache."""
    prompt = episodes[0].prompt
    prefill = _prefill(model, prompt)
    fed = [episode.completion[:-1] for episode in episodes]
    if not any(fed):
        return prefill.logits_V.expand(len(episodes), -1)
    owners = model.tensor([[number for number, tokens in enumerate(fed) for _ in tokens]])
    logits_TV = model.forward(
        model.tensor([[token for tokens in fed for token in tokens]]),
        keep=owners.shape[1],
        attention_mask=continuation_mask(len(prompt), owners, model.network.dtype),
        position_ids=model.tensor([[len(prompt) + step for tokens in fed for step in range(len(tokens))]]),
        cache=copy.deepcopy(prefill.cache),
        use_cache=True,
    ).logits[0]
    rests = logits_TV.split([len(tokens) for tokens in fed])
    return torch.cat([part for rest in rests for part in (prefill.logits_V[None], rest)])


def _prefill(model: Model, prompt: Tokens) -> Prefill:
    if prompt not in model.prefills:
        while model.prefills and sum(map(len, model.prefills)) + len(prompt) > KEPT_TOKENS:
            # Every contribution goes through the prompts in one order, so the oldest are the next needed.
            model.prefills.popitem()
        output = model.forward(model.tensor([prompt]), keep=1, use_cache=True)
        cache = output["cache" if "cache" in output else "past_key_values"]
        model.prefills[prompt] = Prefill(cache, output.logits[0, -1].clone())
    return model.prefills[prompt]
