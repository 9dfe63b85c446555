"""Cuts a batch into units, and a unit into micro-batches, by the manifest and the batch alone.

A unit is ceil(B / 32) consecutive groups, and has backward passes of its own. Its distinct completions are
sorted by their tokens, and each text adds only what follows its common prefix with the previous one. A
micro-batch ends before it would exceed `grpo.micro_batch_tokens`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dgrpo.node.grpo.advantages import EPSILON, within_range
from dgrpo.node.policy.exact.layout import Indices, Layout, SlotTree, Text, shared_length
from dgrpo.node.policy.model.model import Tokens
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.policy.training.weighting import Copy
from dgrpo.node.swarm.training_settings import GrpoSettings


class Distinct(NamedTuple):
    """A distinct completion, which is computed once however often it was sampled."""

    prompt: Tokens
    completion: Tokens
    advantage: float
    copies: list[Copy]


@dataclass(frozen=True)
class ExactMicroBatch:
    """The completions of one forward and backward pass, and their layout."""

    completions: list[Distinct]
    layout: Layout
    # For each of their tokens, the place in the layout that predicts it.
    places_T: Indices

    @property
    def texts(self) -> tuple[tuple[Tokens, Tokens], ...]:
        return tuple((each.prompt, each.completion) for each in self.completions)


def units_of(
    batch: Sequence[Group], settings: GrpoSettings, device: torch.device
) -> list[list[ExactMicroBatch]]:
    """Returns each unit's micro-batches. It leaves out the groups that add nothing to the gradient."""
    size = settings.unit_size
    units: dict[int, dict[tuple[Tokens, Tokens, float], list[Copy]]] = {}
    for place, group in enumerate(batch):
        if not (group.has_signal or (settings.kl and group.in_loss)):
            continue
        unit = units.setdefault((place if group.place is None else group.place) // size, {})
        found = advantages(group.rewards, scaled=settings.objective != "dr_grpo")
        for at in group.in_loss:
            unit.setdefault((group.prompt, group.completions[at], found[at]), []).append(Copy.of(group, at))
    return [
        cut([Distinct(*key, unit[key]) for key in sorted(unit)], settings.micro_batch_tokens, device)
        for unit in units.values()
    ]


def advantages(rewards: Sequence[float], *, scaled: bool) -> list[float]:
    """Returns what `group_advantages` does, but with sums that are the same on every machine."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    rewards = within_range(rewards)
    mean = math.fsum(rewards) / len(rewards)
    gaps = [each - mean for each in rewards]
    spread = math.sqrt(math.fsum(each * each for each in gaps) / (len(gaps) - 1))
    return [each / (spread + EPSILON) for each in gaps] if scaled else gaps


def cut(completions: list[Distinct], most: int, device: torch.device) -> list[ExactMicroBatch]:
    """Cuts sorted completions into micro-batches of up to `most` tokens.

    A text counts only for the tokens after the beginning that it has in common with the one before.
    """
    cuts: list[tuple[list[Distinct], SlotTree, list[Indices]]] = []
    before = Text()
    for each in completions:
        # The last token predicts nothing.
        text = each.prompt + each.completion[:-1]
        if not cuts or len(cuts[-1][1]) + len(text) - shared_length(text, before.tokens) > most:
            cuts.append(([], SlotTree(), []))
            before = Text()
        own, tree, places = cuts[-1]
        before = tree.add(text, before)
        own.append(each)
        places.append(before.path[len(each.prompt) - 1 :])
    return [
        ExactMicroBatch(own, Layout.of(device, tree.parts), np.concatenate(places))
        for own, tree, places in cuts
    ]
