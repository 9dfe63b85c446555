"""Logits that are computed only a chunk at a time. T runs over positions, and V over the vocabulary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# It fixes the order of summation, so it is the same for every member.
CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class Readout:
    # The last hidden states. Where the head cannot be run apart, the logits, and `head` does nothing.
    states_TD: Tensor
    head: Callable[[Tensor], Tensor]
    vocabulary_size: int

    def whole(self) -> Tensor:
        return self.head(self.states_TD)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self.states_TD), self._chunk):
            places = slice(start, start + self._chunk)
            yield places, self.head(self.states_TD[places])

    def logprobs(self, targets_T: Tensor, temperature: float) -> Tensor:
        def of_chunk(states_TD: Tensor, targets_T: Tensor) -> Tensor:
            return (
                (self.head(states_TD).float() / temperature)
                .log_softmax(-1)
                .gather(1, targets_T[:, None])[:, 0]
            )

        if len(targets_T) <= self._chunk:
            return of_chunk(self.states_TD, targets_T)
        chunks = zip(self.states_TD.split(self._chunk), targets_T.split(self._chunk), strict=True)
        # The backward pass computes each chunk's logits again, so none are kept.
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    @property
    def _chunk(self) -> int:
        return max(1, CHUNK_LOGITS // self.vocabulary_size)
