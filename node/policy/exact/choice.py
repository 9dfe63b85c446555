"""Chooses the next token from exact logits.

Candidates are the tokens whose logit is at least the k-th best. Top-p then adds their probabilities from the
best down, as whole multiples of 2**-40, and raises that threshold. Equal logits are in or out together. The
winner has the best logit / temperature plus noise. Ties go to the lowest id, for tokens and experts alike,
and a router adds its experts' outputs from the best down.

R runs over rows, V over the vocabulary, C over the best tokens.
"""

import numpy as np
import torch
from torch import Tensor

from dgrpo.node.policy.exact import doubles
from dgrpo.node.policy.exact.doubles import Doubles
from dgrpo.node.policy.exact.layout import Indices
from dgrpo.node.policy.sampling.noise import uniform_noise
from dgrpo.node.swarm.training_settings import SamplingSettings

# Top-p adds up probabilities as whole multiples of one over this.
MASS = 2.0**40


def choose(logits_RV: Tensor, seeds_R: Indices, positions_R: Indices, sampling: SamplingSettings) -> Indices:
    """Returns the candidate with the best logit plus noise, or the lowest id among equals."""
    logits_RC, tokens_RC, edges_R1 = candidates(logits_RV, sampling)
    noise_RC = -doubles.log(-doubles.log(1 - uniform_noise(seeds_R, positions_R, tokens_RC)))
    scores_RC = np.where(logits_RC >= edges_R1, logits_RC / sampling.temperature + noise_RC, -np.inf)
    best_RC = scores_RC == scores_RC.max(1, keepdims=True)
    chosen_R: Indices = np.where(best_RC, tokens_RC, logits_RV.shape[1]).min(1)
    return chosen_R


def candidates(logits_RV: Tensor, sampling: SamplingSettings) -> tuple[Doubles, Indices, Doubles]:
    """Returns logits and ids that include every candidate's, and each row's least logit for a candidate.

    Tokens with equal logits are in or out together, so the order that `topk` gives them decides nothing.
    """
    vocabulary = logits_RV.shape[1]
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    if top_k == vocabulary and sampling.top_p == 1:
        logits_RC = logits_RV.cpu().numpy().astype(np.float64)
        return logits_RC, np.arange(vocabulary)[None], logits_RC.min(1, keepdims=True)
    count = top_k + 2
    while True:
        logits_RC, tokens_RC = _best(logits_RV, min(count, vocabulary))
        edges_R1 = logits_RC[:, top_k - 1 : top_k]
        if count >= vocabulary or (logits_RC[:, -1:] < edges_R1).all():
            break
        count *= 4
    if sampling.top_p < 1:
        terms_RC = doubles.exp((logits_RC - logits_RC[:, :1]) / sampling.temperature) * (
            logits_RC >= edges_R1
        )
        masses_RC = (terms_RC * MASS).astype(np.int64).cumsum(1)
        last_R1 = (masses_RC < sampling.top_p * masses_RC[:, -1:]).sum(1, keepdims=True)
        edges_R1 = np.take_along_axis(logits_RC, last_R1, 1)
    width = (logits_RC >= edges_R1).sum(1).max()
    return logits_RC[:, :width], tokens_RC[:, :width], edges_R1


def _best(logits_RV: Tensor, count: int) -> tuple[Doubles, Indices]:
    logits_RC, tokens_RC = logits_RV.topk(count)
    # One transfer, and so one wait.
    bits_RC, ids_RC = torch.stack([logits_RC.view(torch.int32), tokens_RC.int()]).cpu().numpy()
    return bits_RC.view(np.float32).astype(np.float64), ids_RC.astype(np.int64)
