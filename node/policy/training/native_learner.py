"""The GRPO update in native arithmetic: the stock model's passes, autograd, and torch's Adam."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dgrpo.node.grpo.monitors import Weighed
from dgrpo.node.grpo.objective import kl_estimate
from dgrpo.node.policy.model.activation_checkpointing import activation_checkpointing
from dgrpo.node.policy.model.chunked_logits import ChunkedLogits
from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.model.packing import chunked_completion_logits
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.policy.training.learner import MOMENTS, Learner, Update
from dgrpo.node.policy.training.micro_batches import MicroBatch, micro_batches_of
from dgrpo.node.policy.training.weighting import Weighting
from dgrpo.node.swarm.training_settings import GrpoSettings

# A new Adam takes a full step on a gradient that is only rounding error, and members round differently.
# So a restarted one begins as if it had seen an even gradient of this norm.
RESTART_FLOOR = 0.1
# Lifts float16's gradients above its underflow. After an overflow the passes are run again with the next.
FLOAT16_SCALES = (2.0**14, 2.0**7, 1.0)


class NativeLearner(Learner):
    counters = ("step",)

    def __init__(
        self,
        model: Model,
        settings: GrpoSettings,
        temperature: float,
        max_tokens: int = 1,
        weighting: Weighting | None = None,
    ) -> None:
        super().__init__(model, settings, temperature, max_tokens, weighting)
        self.optimiser = torch.optim.Adam(self._parameters.values(), lr=settings.lr)
        self._reference = replace(model, network=self._copied_network()) if settings.kl else None

    def restart_from(self, weights: Mapping[str, Tensor], floor: float = RESTART_FLOOR) -> None:
        """Takes these weights, with an Adam that begins as if it had seen a gradient of norm `floor`.

        An anchor has no optimiser state, and a joiner none of its own to keep. An empty Adam would take full
        steps on mere rounding error.
        """
        _, decay = self.optimiser.defaults["betas"]
        second_moment = (1 - decay) * floor**2 / sum(each.numel() for each in weights.values())
        state: dict[str, Tensor] = {}
        for name, each in weights.items():
            state |= {f"weights/{name}": each, f"step/{name}": torch.tensor(0.0)}
            # Expanded, so that only `restore` makes the copy.
            for moment, value in zip(MOMENTS, (0.0, second_moment), strict=True):
                state[f"{moment}/{name}"] = torch.tensor(value).expand(each.shape)
        self.restore(state)

    def _update(self, batch: Sequence[Group], seed: int) -> Update:
        self._weights_change()
        if not (micro_batches := micro_batches_of(self.model, batch, self.settings)):
            return Update()
        self.optimiser.param_groups[0]["lr"] = self.lr
        completions = sum(len(group.completions) for group in batch)
        size = (completions, sum(group.tokens_in_loss for group in batch), self._max_tokens)
        fractions = [
            self._objective.loss_fractions(each.lengths_S, each.counts_S, *size) for each in micro_batches
        ]
        steps, loss, norm = 0, 0.0, 0.0
        for update in range(self.settings.updates):
            for scale in FLOAT16_SCALES if self.settings.precision == "float16" else (1.0,):
                # Every member must draw the same values, and only this generator promises them.
                noise = np.random.RandomState(seed % 2**32)
                loss = sum(
                    self._backward(*each, update, scale, noise)
                    for each in zip(micro_batches, fractions, strict=True)
                )
                if (stepped := self._step(scale)) is not None:
                    steps, norm = steps + 1, stepped
                    break
        weighed = [
            each.weighed(self._objective, fractions_T, self._temperature)
            for each, fractions_T in zip(micro_batches, fractions, strict=True)
        ]
        with_signal = sum(group.has_signal for group in batch)
        return Update(with_signal, steps, self.settings.updates - steps, loss, norm, Weighed.joined(weighed))

    def _backward(
        self,
        micro_batch: MicroBatch,
        fractions_T: Tensor,
        update: int,
        scale: float,
        noise: np.random.RandomState,
    ) -> float:
        """Adds one micro-batch's gradient, and returns its loss."""
        if self._reference and micro_batch.reference_T is None:
            with torch.no_grad(), self._reading(self._reference, micro_batch) as (chunked, targets_T):
                micro_batch.reference_T = chunked.logprobs(targets_T, self._temperature)
        with (
            activation_checkpointing(self.model, micro_batch.packed.tokens(micro_batch.episodes)),
            self._reading(self.model, micro_batch) as (chunked, targets_T),
        ):
            if update:
                logprobs_T = chunked.logprobs(targets_T, self._temperature)
            else:
                scores = chunked.scores(targets_T, self._temperature)
                micro_batch.begin(scores, self._weighting, noise)
                logprobs_T = scores.logprobs_T
        ratios_T = self._objective.ratios(logprobs_T, micro_batch.old_T, micro_batch.lengths_S)
        micro_batch.note_clipping(update, self._objective.clips(ratios_T, micro_batch.advantages_T))
        losses_T = self._objective.losses(ratios_T, micro_batch.advantages_T, micro_batch.scales_T)
        if micro_batch.reference_T is not None:
            losses_T = losses_T + self.settings.kl * kl_estimate(logprobs_T, micro_batch.reference_T)
        loss = (losses_T * fractions_T).sum()
        (loss * scale).backward()
        return loss.item()

    @contextmanager
    def _reading(self, model: Model, micro_batch: MicroBatch) -> Iterator[tuple[ChunkedLogits, Tensor]]:
        """Yields the micro-batch's logits and target tokens, in `grpo.precision`."""
        dtype = getattr(torch, self.settings.precision)
        # Without the cache of cast weights, which would be a second copy of the model.
        with torch.autocast(model.network.device.type, dtype, dtype != torch.float32, cache_enabled=False):
            yield chunked_completion_logits(model, micro_batch.episodes, micro_batch.packed)

    def _step(self, scale: float) -> float | None:
        """Steps, and returns the gradient's norm.

        If that is not finite, it takes no step and returns None.
        """
        for parameter in self._parameters.values() if scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad /= scale
        limit = self.settings.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit)
        if norm.isfinite():
            self.optimiser.step()
        self.optimiser.zero_grad()
        return float(norm) if norm.isfinite() else None

    def _optimiser_state(self) -> dict[str, Tensor]:
        return {
            f"{part}/{name}": tensor
            for name, parameter in self._parameters.items()
            for part, tensor in self.optimiser.state.get(parameter, {}).items()
        }

    def _restore_optimiser(self, state: Mapping[str, Tensor]) -> None:
        places = {name: place for place, name in enumerate(self._parameters)}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            moments.setdefault(places[name], {})[part] = tensor.clone(memory_format=torch.contiguous_format)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
