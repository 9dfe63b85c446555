"""A prompt's scored completions, and the switch that leaves out those that would sabotage the update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from dgrpo.node.policy.model import Model, Tokens
from dgrpo.node.policy.packing import Episode, completion_readout, pack
from dgrpo.node.swarm.training_settings import GrpoSettings

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    prompt: Tokens
    completions: tuple[Tokens, ...]
    rewards: tuple[float, ...]
    # The sampler's, for each token, where contributions carry them.
    logprobs: tuple[tuple[float, ...], ...] = ()
    # By which the monitors tell the batch's completions apart. They have no part in the update.
    numbers: tuple[int, ...] = ()

    @property
    def has_signal(self) -> bool:
        return len(set(self.rewards)) > 1

    def only(self, places: Sequence[int]) -> "Group":
        def kept(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(values[at] for at in places) if values else ()

        return Group(
            self.prompt, kept(self.completions), kept(self.rewards), kept(self.logprobs), kept(self.numbers)
        )


@torch.no_grad()
def without_foreign_losers(
    model: Model, batch: Sequence[Group], settings: GrpoSettings, temperature: float
) -> list[Group]:
    """Pushing down what the model would never write has no end, and drags down the text around it."""
    losers = [
        Episode(group.prompt, completion)
        for group in batch
        for completion, reward in zip(group.completions, group.rewards, strict=True)
        if reward < max(group.rewards)
    ]
    episodes, foreign = list(dict.fromkeys(losers)), set()
    for micro in pack(model, episodes, settings.micro_batch_tokens):
        readout, targets_T = completion_readout(model, episodes, micro)
        chances_T = readout.logprobs(targets_T, temperature).exp()
        each_chances = chances_T.split([len(episodes[index].completion) for index in micro.order])
        foreign |= {
            episodes[index]
            for index, chances in zip(micro.order, each_chances, strict=True)
            if chances.min() < settings.min_probability
        }
    return [
        group.only(
            [
                at
                for at, completion in enumerate(group.completions)
                if group.rewards[at] == max(group.rewards) or Episode(group.prompt, completion) not in foreign
            ]
        )
        for group in batch
    ]
