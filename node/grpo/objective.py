"""The GRPO loss, token by token. T runs over the completion tokens of a micro-batch."""

import torch
from torch import Tensor


def clipped_loss(logprobs_T: Tensor, old_logprobs_T: Tensor, advantages_T: Tensor, clip: float) -> Tensor:
    ratio_T = torch.exp(logprobs_T - old_logprobs_T)
    return -torch.minimum(ratio_T * advantages_T, ratio_T.clamp(1 - clip, 1 + clip) * advantages_T)


def kl_estimate(logprobs_T: Tensor, reference_logprobs_T: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy, reference) that is never negative."""
    gap_T = reference_logprobs_T - logprobs_T
    return torch.exp(gap_T) - gap_T - 1


def sequence_mean_weights(lengths_S: Tensor, counts_S: Tensor, batch_sequences: int) -> Tensor:
    """Each token's part in a mean over its sequence, then over a batch that has `counts_S` of each."""
    return (counts_S / (lengths_S * batch_sequences)).repeat_interleave(lengths_S)
