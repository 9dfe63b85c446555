"""Lays completions out for a forward pass, so that a group's prompt is computed once.

A packed row is a prompt followed by several of its completions. Each completion's positions restart
where the prompt ends, and the attention mask hides the completions from each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dgrpo.node.policy.model import Model, Tokens

_PROMPT, _PADDING = -1, -2


@dataclass(frozen=True)
class Episode:
    prompt: Tokens
    completion: Tokens


@dataclass(frozen=True)
class MicroBatch:
    # Each row's episodes, as indices into the list that was packed.
    rows: list[list[int]]

    @property
    def order(self) -> list[int]:
        return [index for row in self.rows for index in row]


def pack(model: Model, episodes: Sequence[Episode], token_budget: int) -> list[MicroBatch]:
    """Depends on nothing but its arguments, so every member sums the gradient in one order."""
    rows: list[list[int]] = []
    widths: list[int] = []
    # The packed mask replaces the model's own, so it is right only within the attention window.
    row_budget = min(token_budget, model.context_size or token_budget, model.attention_window or token_budget)
    for index, episode in enumerate(episodes):
        fed = len(episode.completion) - 1
        same_prompt = bool(rows) and episodes[rows[-1][0]].prompt == episode.prompt
        if model.shares_prompts and same_prompt and widths[-1] + fed <= row_budget:
            rows[-1].append(index)
            widths[-1] += fed
        else:
            rows.append([index])
            widths.append(len(episode.prompt) + fed)

    # Rows of like width go together, which wastes the least on padding.
    micro_batches: list[MicroBatch] = []
    for width, row in sorted(zip(widths, rows, strict=True)):
        fits = bool(micro_batches) and (len(micro_batches[-1].rows) + 1) * width <= token_budget
        if fits and width <= row_budget:
            micro_batches[-1].rows.append(row)
        else:
            micro_batches.append(MicroBatch([row]))
    return micro_batches


def completion_logits(model: Model, episodes: Sequence[Episode], micro: MicroBatch) -> tuple[Tensor, Tensor]:
    """The logits that predict each completion token, [T, V], and those tokens, [T], in `micro.order`."""
    tokens, positions, owners = [], [], []
    source_rows: list[int] = []
    source_columns: list[int] = []
    for row_number, row in enumerate(micro.rows):
        prompt = episodes[row[0]].prompt
        tokens.append(list(prompt))
        positions.append(list(range(len(prompt))))
        owners.append([_PROMPT] * len(prompt))
        for index in row:
            # The last token predicts nothing, so it is not fed; the first is predicted by the prompt.
            fed = episodes[index].completion[:-1]
            source_rows += [row_number] * (len(fed) + 1)
            source_columns += [len(prompt) - 1, *range(len(tokens[-1]), len(tokens[-1]) + len(fed))]
            tokens[-1] += fed
            positions[-1] += range(len(prompt), len(prompt) + len(fed))
            owners[-1] += [index] * len(fed)

    width = max(map(len, tokens))

    def padded(rows: list[list[int]], filler: int) -> Tensor:
        return model.tensor([row + [filler] * (width - len(row)) for row in rows])

    # Unpacked rows need no mask: their padding is on the right, where no real token looks.
    layout: dict[str, Any] = {}
    if any(len(row) > 1 for row in micro.rows):
        mask = _packed_mask(padded(owners, _PADDING), model.network.dtype)
        layout = {"attention_mask": mask, "position_ids": padded(positions, 0)}
    logits = model.forward(padded(tokens, 0), keep=width - min(source_columns), **layout).logits
    kept = logits.shape[1]
    sources_T = model.tensor(source_rows) * kept + model.tensor(source_columns) - (width - kept)
    targets_T = model.tensor([token for index in micro.order for token in episodes[index].completion])
    # The gradient of index_select adds up repeated rows in a fixed order; that of indexing may not.
    return logits.flatten(0, 1).index_select(0, sources_T), targets_T


def continuation_mask(prompt_length: int, owners_RW: Tensor, dtype: torch.dtype) -> Tensor:
    """For packed completions whose prompt is in the cache."""
    return torch.nn.functional.pad(_packed_mask(owners_RW, dtype), (prompt_length, 0))


def _packed_mask(owners_RW: Tensor, dtype: torch.dtype) -> Tensor:
    queries, keys = owners_RW[:, :, None], owners_RW[:, None, :]
    visible = ((keys == queries) | (keys == _PROMPT)).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[:, None]
