"""Allows for near ties between experts. Any rounding can swap two, and the logits then jump.

Before a checker refuses a token, it tries the text alone, and then with each of the last few ties swapped.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from dgrpo.node.policy.model.model import Model, Tokens
from dgrpo.node.policy.sampling.draws import Draws
from dgrpo.node.policy.tolerance.margins import margins_of
from dgrpo.node.policy.verify.verification import Claim, Deviation, Misstatement
from dgrpo.node.swarm.training_settings import SamplingSettings

# Two experts tie if their scores are this near: float32's rounding, plus a part of the slack for drift.
ROUNDING_TIE = 1e-4
SLACK_TIE = 0.05
# Each tie that is tried costs a pass, and gives an attacker one more choice.
TRIED_TIES = 4


class Tie(NamedTuple):
    """A position at which a router's last chosen expert is barely ahead of the next."""

    router: Module
    position: int
    gap: float
    # The change in the router's input that makes the other expert win.
    nudge_D: Tensor


def routers_of(model: Model) -> list[Module]:
    """Returns the model's routers: the modules that have a matrix to score experts with, and a `top_k`."""
    return [
        each
        for each in model.network.modules()
        if isinstance(weight := getattr(each, "weight", None), Tensor)
        and 0 < getattr(each, "top_k", 0) < len(weight)
    ]


@torch.inference_mode()
def is_close_routing(
    model: Model, claim: Claim, found: Deviation, sampling: SamplingSettings, slack: float
) -> bool:
    """Returns whether the token is within the slack once one near tie between experts is swapped."""
    text = claim.prompt + claim.completion[: found.step]
    for logits_V in _routings(model, text, ROUNDING_TIE + SLACK_TIE * slack):
        left = _deviation_under(logits_V, claim, found, sampling, slack)
        if left is None or not left.exceeds(slack):
            return True
    return False


def _deviation_under(
    logits_V: Tensor, claim: Claim, found: Deviation, sampling: SamplingSettings, slack: float
) -> Deviation | None:
    """Returns the deviation as it is under these logits, or None if they choose the claimed token."""
    step, token = found.step, claim.completion[found.step]
    draws = Draws(logits_V[None], np.array([claim.seed]), np.array([len(claim.prompt) - 1 + step]), sampling)
    if isinstance(found, Misstatement):
        return replace(found, margin=abs(claim.logprobs[step] - float(draws.logprobs(np.array([token]))[0])))
    if draws.choice().tokens_R[0] == token:
        return None
    return replace(found, margin=float(margins_of(draws, torch.tensor([[token]]), slack)))


def _routings(model: Model, text: Tokens, widest: float) -> Iterator[Tensor]:
    """Yields the next token's logits from the text alone, then with each tie swapped, the latest first."""
    if not (routers := routers_of(model)):
        return
    ties: list[Tie] = []
    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_pre_hook(partial(_find_ties, ties, widest)))
        logits_V = model.next_logits(text)
    yield logits_V
    for tie in sorted(ties, key=lambda each: (-each.position, each.gap))[:TRIED_TIES]:
        with tie.router.register_forward_pre_hook(partial(_swap, tie)):
            logits_V = model.next_logits(text)
        yield logits_V


def _find_ties(ties: list[Tie], widest: float, router: Any, inputs: tuple[Tensor, ...]) -> None:
    weight_ED = router.weight.float()
    scores_TK, experts_TK = (inputs[0].flatten(0, -2).float() @ weight_ED.T).topk(router.top_k + 1)
    gaps_T = scores_TK[:, -2] - scores_TK[:, -1]
    for position in (gaps_T < widest).nonzero()[:, 0].tolist():
        last_in, first_out = experts_TK[position, -2:]
        toward_D, gap = weight_ED[first_out] - weight_ED[last_in], float(gaps_T[position])
        ties.append(
            Tie(router, position, gap, toward_D * (gap + ROUNDING_TIE / 10) / toward_D.square().sum())
        )


def _swap(tie: Tie, _: Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    states = inputs[0].clone(memory_format=torch.contiguous_format)
    states.view(-1, states.shape[-1])[tie.position] += tie.nudge_D
    return (states, *inputs[1:])
