"""A prompt's scored completions, and the switch that leaves out those that would sabotage the update."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dgrpo.node.policy.model import Model, Tokens
from dgrpo.node.policy.packing import Episode, completion_readout, pack
from dgrpo.node.swarm.training_settings import GrpoSettings


@dataclass(frozen=True)
class Group:
    prompt: Tokens
    completions: tuple[Tokens, ...]
    rewards: tuple[float, ...]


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
    kept = []
    for group in batch:
        pairs = zip(group.completions, group.rewards, strict=True)
        best = max(group.rewards)
        completions, rewards = zip(
            *(
                (each, reward)
                for each, reward in pairs
                if reward == best or Episode(group.prompt, each) not in foreign
            ),
            strict=True,
        )
        kept.append(Group(group.prompt, completions, rewards))
    return kept
