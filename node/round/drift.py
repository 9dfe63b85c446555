"""How far apart two members' weights are, in the units of the slack."""

import secrets
from collections.abc import Mapping, Sequence
from math import floor, inf, isfinite, log2

import torch
from torch import Tensor

from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.model.packing import Episode, completion_logits, pack
from dgrpo.node.protocol.chain.anchors import Distance
from dgrpo.node.protocol.messages.bodies import PROBE_VALUES
from dgrpo.node.round.amending import with_settings
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import round_slots
from dgrpo.node.swarm.manifest import Manifest

# The same for every member, since it fixes the order of a probe's values.
PASS_TOKENS = 2048
PROBE_ROWS = 8
FRESH_PROMPTS = 16
# The likeliest tokens at a position, among which a margin can arise.
CONTENDERS = 8


@torch.no_grad()
def drift_probe(trainer: Trainer, round_number: int) -> tuple[float, ...]:
    """Return the best token's lead at each place in texts that all know: the round's first answers."""
    slots = round_slots(trainer.founding, round_number, len(trainer.dataset.training))
    rows = [trainer.row(slot.row) for slot in slots if not slot.sample][:PROBE_ROWS]
    length = min(PROBE_VALUES // PROBE_ROWS, trainer.founding.sampling.max_tokens)
    episodes = [
        Episode(prompt, trainer.model.encode_completion(row.answer, length))
        for prompt, row in zip(trainer.prompts(rows), rows, strict=True)
    ]
    best_T2 = _logprobs(trainer, trainer.model, episodes).topk(2).values
    return tuple((best_T2[:, 0] - best_T2[:, 1]).tolist())


def drift_between(own: Sequence[float], other: Sequence[float]) -> float | None:
    """Return the largest gap between two probes, or None if no member could have made the other."""
    if not own or len(own) != len(other) or not all(map(isfinite, other)):
        return None
    return max(abs(mine - theirs) for mine, theirs in zip(own, other, strict=True))


@torch.no_grad()
def distance(trainer: Trainer, weights: Mapping[str, Tensor]) -> Distance:
    """Return how far weights are from this member's, on secret prompts that none can be fitted to."""
    rows = [secrets.choice(trainer.dataset.training) for _ in range(FRESH_PROMPTS)]
    # At the founding length, so that no amendment can shorten the test.
    sampled = with_settings(trainer, {}).sample(rows, [secrets.randbits(63) for _ in rows])
    episodes = list(map(Episode, trainer.prompts(rows), sampled))
    own = trainer.learner.weights()
    squares = sum(float((own[name].cpu() - weights[name]).double().square().sum()) for name in own)
    steps = (squares / sum(each.numel() for each in own.values())) ** 0.5 / trainer.founding.grpo.lr
    # One episode at a time, since a large vocabulary's logits fill memory.
    before = [_logprobs(trainer, trainer.model, [each]).topk(CONTENDERS) for each in episodes]
    with trainer.learner.borrowing(weights):
        gaps = [
            (_logprobs(trainer, trainer.model, [each]).gather(1, tokens_TC) - values_TC).abs().max()
            for each, (values_TC, tokens_TC) in zip(episodes, before, strict=True)
        ]
    gap = float(torch.stack(gaps).max())
    return Distance(*(each if isfinite(each) else inf for each in (steps, gap)))


def rounded_for_anchor(weights: Mapping[str, Tensor], manifest: Manifest) -> dict[str, Tensor]:
    """Round weights to a grid far finer than an anchor's limits, so that they compress well."""
    grid = 2.0 ** floor(log2(manifest.grpo.lr * min(manifest.slack, manifest.anchor_steps) / 16))
    return {name: (each.cpu() / grid).round() * grid for name, each in weights.items()}


def _logprobs(trainer: Trainer, model: Model, episodes: Sequence[Episode]) -> Tensor:
    passes = [completion_logits(model, episodes, micro)[0] for micro in pack(model, episodes, PASS_TOKENS)]
    return (torch.cat(passes).float() / trainer.manifest.sampling.temperature).log_softmax(-1)
