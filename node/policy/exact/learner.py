"""The GRPO update in exact arithmetic.

The backward pass uses the forward pass's products, without autograd. Attention runs in tiles of up to 64 of a
text's new tokens, and a key's gradient is added up tile by tile. Within a unit, a token's loss is divided by
its completion's length or by `sampling.max_tokens`. The rest of the objective's divisor applies after the
units' sum. Groups without signal are skipped.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dgrpo.node.grpo.monitors import Weighed
from dgrpo.node.policy.exact.doubles import Doubles
from dgrpo.node.policy.exact.formulas import bounded
from dgrpo.node.policy.exact.head import head_backward, logprobs_of
from dgrpo.node.policy.exact.held import HeldPass, Texts
from dgrpo.node.policy.exact.loss import Loss
from dgrpo.node.policy.exact.model import require_bounded
from dgrpo.node.policy.exact.optimiser import ExactAdam
from dgrpo.node.policy.exact.transformer import Transformer
from dgrpo.node.policy.exact.units import Distinct, ExactMicroBatch, cut, units_of
from dgrpo.node.policy.exact.weights import Gradients
from dgrpo.node.policy.model.chunked_logits import ChunkedLogits
from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.policy.training.learner import Learner, Update
from dgrpo.node.policy.training.weighting import Weighting
from dgrpo.node.swarm.training_settings import GrpoSettings

# The fraction of `Memory.activations` that a unit's logits may take between its check and its gradient.
LOGITS_FRACTION = 0.25


class ExactLearner(Learner):
    counters = ("step", "grid")

    def __init__(
        self,
        model: Model,
        settings: GrpoSettings,
        temperature: float,
        max_tokens: int = 1,
        weighting: Weighting | None = None,
    ) -> None:
        super().__init__(model, settings, temperature, max_tokens, weighting)
        assert model.exact
        self.exact, self._kernels = model.exact, model.exact.kernels
        slots = settings.prompts * settings.group
        self.optimiser = ExactAdam(
            self._kernels, self._parameters, settings.lr, settings.max_grad_norm, slots
        )
        self._reference = Transformer(self._copied_network(), self._kernels) if settings.kl else None

    def resize(self, settings: GrpoSettings, max_tokens: int) -> None:
        super().resize(settings, max_tokens)
        self.optimiser.resize(settings.prompts * settings.group)

    def restart_from(self, weights: Mapping[str, Tensor]) -> None:
        """Takes these weights with an empty optimiser. It needs no floor, since all members round alike."""
        self.reset_to(weights)

    def restore(self, state: dict[str, Tensor]) -> None:
        require_bounded(state.items())
        super().restore(state)

    def _update(self, batch: Sequence[Group], seed: int) -> Update:
        self.exact.forget_prompts()
        # An update that ran out of memory may have left some.
        self.optimiser.discard()
        settings = self.settings
        micro_batches = [each for unit in units_of(batch, settings, self._kernels.device) for each in unit]
        if not micro_batches:
            return Update()
        losses = [self.loss_of(each, seed) for each in micro_batches]
        for _ in range(settings.updates):
            for micro, loss in zip(micro_batches, losses, strict=True):
                self.backward(micro, loss, self.optimiser)
            norm = self.step(batch)
        self.optimiser.discard()
        return self.figures(batch, losses, norm)

    def loss_of(self, micro: ExactMicroBatch, seed: int) -> Loss:
        return Loss(micro.completions, self.settings, self._weighting, self._max_tokens, seed)

    def step(self, batch: Sequence[Group]) -> float:
        """Steps on the optimiser's sums, which are of this batch. Returns the gradient's norm."""
        self._weights_change()
        self.optimiser.lr = self.lr
        return self.optimiser.step(self._divisor(batch))

    def figures(self, batch: Sequence[Group], losses: Sequence[Loss], norm: float) -> Update:
        """Returns what an update did, from the losses of all its micro-batches."""
        divisor = self._divisor(batch)
        weighed = Weighed.joined([each.weighed(divisor, self._temperature) for each in losses])
        total = math.fsum(each.total() for each in losses) / divisor
        return Update(
            sum(group.has_signal for group in batch), self.settings.updates, 0, total, norm, weighed
        )

    @contextmanager
    def holding(self, texts: Collection[Texts]) -> Iterator[None]:
        """Runs a unit's forward passes now, so that both the seed check and `backward` can use them.

        `backward` runs a micro-batch again if the rewards have changed which completions it has.
        """
        distinct = [Distinct(*each, 0.0, []) for each in sorted(set(texts))]
        micro_batches = cut(distinct, self.settings.micro_batch_tokens, self._kernels.device)
        room = self.model.memory.activations * 1e9
        logit_bytes = 4 * self.model.vocabulary_size * sum(len(each.places_T) for each in micro_batches)
        keeps_logits = logit_bytes <= LOGITS_FRACTION * room
        try:
            for micro in micro_batches:
                self.exact.held.append(
                    self._forward(micro, room / len(micro_batches), keeps_logits=keeps_logits)
                )
            yield
        finally:
            self.exact.held.clear()

    def backward(self, micro: ExactMicroBatch, loss: Loss, gradients: Gradients) -> None:
        """Adds one micro-batch's gradient."""
        transformer, kernels, places_T = (
            self.exact.transformer,
            self._kernels,
            micro.layout.to_device(micro.places_T),
        )

        def logprobs(own: Transformer, states: Tensor) -> Doubles:
            return logprobs_of(
                kernels, own.head, states.index_select(0, places_T), loss.tokens_T, self._temperature
            )

        if self._reference and loss.reference_T is None:
            loss.reference_T = logprobs(self._reference, self._reference.states(micro.layout))
        held = next((each for each in self.exact.held if each.texts == micro.texts), None)
        forward = held or self._forward(micro, self.model.memory.activations * 1e9, keeps_logits=False)
        states = forward.states
        loss.begin_update(logprobs(transformer, states) if loss.needs_logprobs else None)
        predicting_TD = states.index_select(0, places_T)
        found_TD = head_backward(
            kernels,
            transformer.head,
            predicting_TD,
            loss.tokens_T,
            self._temperature,
            loss.slopes,
            gradients,
            forward.logits_TV,
        )
        of_states, lengths = torch.zeros_like(states), loss.lengths_S.tolist()
        # Completion by completion, so that a shared token's terms are added in one order.
        for places, found in zip(places_T.split(lengths), found_TD.split(lengths), strict=True):
            of_states.index_copy_(0, places, of_states.index_select(0, places) + found)
        forward.backward(bounded(of_states), gradients)

    def _forward(self, micro: ExactMicroBatch, kept_bytes: float, *, keeps_logits: bool) -> HeldPass:
        transformer, size = self.exact.transformer, self.model.vocabulary_size
        states, backward = transformer.states_to_train(micro.layout, kept_bytes)
        predictions = ChunkedLogits(
            states.index_select(0, micro.layout.to_device(micro.places_T)), transformer.head, size
        )
        if not keeps_logits:
            return HeldPass(micro.texts, states, backward, predictions, None)
        logits_TV = predictions.whole()
        return HeldPass(
            micro.texts, states, backward, ChunkedLogits(logits_TV, lambda same: same, size), logits_TV
        )

    def _divisor(self, batch: Sequence[Group]) -> float:
        if self._objective.mean_over == "tokens":
            return sum(group.tokens_in_loss for group in batch) / self._max_tokens
        return sum(len(group.completions) for group in batch)

    def _optimiser_state(self) -> dict[str, Tensor]:
        return self.optimiser.state()

    def _restore_optimiser(self, state: Mapping[str, Tensor]) -> None:
        self.optimiser.restore(state)
