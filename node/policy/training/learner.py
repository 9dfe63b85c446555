"""The part of a learner that is the same in both arithmetics."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dgrpo.node.grpo.monitors import Weighed
from dgrpo.node.policy.model.digests import tensors_digest
from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.model.settings import if_memory_runs_out
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.policy.training.negatives import without_low_probability_negatives
from dgrpo.node.policy.training.weighting import Weighting, objective_of
from dgrpo.node.swarm.training_settings import GrpoSettings

# The names of Adam's moments in a checkpoint.
MOMENTS = ("exp_avg", "exp_avg_sq")
NO_ROOM = "choose a larger --device, or fork with a lower grpo.micro_batch_tokens"


@dataclass(frozen=True)
class Update:
    """What one batch's update did."""

    groups_with_signal: int = 0
    steps: int = 0
    # Steps left out because their gradient was not finite.
    skipped_steps: int = 0
    loss: float = 0.0
    gradient_norm: float = 0.0
    tokens: Weighed | None = field(default=None, compare=False)


class Learner(ABC):
    """Holds the trained weights and their optimiser, and applies the GRPO update."""

    # The single numbers that the optimiser keeps for each tensor.
    counters: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        model: Model,
        settings: GrpoSettings,
        temperature: float,
        max_tokens: int = 1,
        weighting: Weighting | None = None,
    ) -> None:
        """Takes the model to train. `max_tokens` is what the objective `dr_grpo` divides by."""
        self.model = model
        # 0 as loaded, and greater after anything that may have changed the weights.
        self.version = 0
        # The rate of the next update. A round sets it from the schedule, so it is no part of the state.
        self.lr = settings.lr
        self.settings = settings
        self._objective = objective_of(settings)
        self._weighting = weighting or Weighting()
        self._temperature = temperature
        self._max_tokens = max_tokens
        self._parameters = {
            name: each for name, each in model.network.named_parameters() if each.requires_grad
        }

    def resize(self, settings: GrpoSettings, max_tokens: int) -> None:
        """Takes the settings of batches of another size, and keeps the optimiser's moments."""
        self.settings, self._max_tokens = settings, max_tokens

    def update(self, batch: Sequence[Group], seed: int = 0) -> Update:
        """Trains on one round's batch. `seed` is used only for `probe.noise`."""
        with self.if_memory_runs_out():
            return self._update(self.without_unlikely(batch), seed)

    def if_memory_runs_out(self) -> AbstractContextManager[None]:
        advice = self.model.memory.less("activations") if self.model.memory.activations else NO_ROOM
        return if_memory_runs_out("updating", advice)

    def without_unlikely(self, batch: Sequence[Group]) -> list[Group]:
        """Returns the groups without what `grpo.min_probability` leaves out."""
        if not self.settings.min_probability:
            return list(batch)
        return without_low_probability_negatives(self.model, batch, self.settings, self._temperature)

    def weights_digest(self) -> bytes:
        return tensors_digest(self._parameters.items())

    def optimiser_digest(self) -> bytes:
        return tensors_digest(self._optimiser_state().items())

    def weights(self) -> dict[str, Tensor]:
        """Returns the trainable tensors themselves, not copies."""
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def state(self) -> dict[str, Tensor]:
        """Returns the weights and the optimiser's state, under their names in a checkpoint."""
        return {f"weights/{name}": each for name, each in self.weights().items()} | self._optimiser_state()

    @abstractmethod
    def restart_from(self, weights: Mapping[str, Tensor]) -> None:
        """Takes these weights, with a new optimiser that every member can make without trusting a peer."""

    @contextmanager
    def borrowing(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Uses these weights until the block ends, and then the learner's own again."""
        own = self.weights()
        try:
            self._weights_change()
            for name, parameter in self._parameters.items():
                parameter.data = weights[name].to(parameter.device)
            yield
        finally:
            self._weights_change()
            for name, parameter in self._parameters.items():
                parameter.data = own[name]

    def fits(self, state: Mapping[str, Tensor]) -> bool:
        """Returns whether a state has the names, shapes and types that this learner needs.

        A digest covers only values and shapes, so it does not vouch for a peer's names and types.
        """
        wanted = {}
        for name, parameter in self._parameters.items():
            wanted[f"weights/{name}"] = parameter.shape
            if f"step/{name}" in state:
                wanted |= {f"{counter}/{name}": torch.Size() for counter in self.counters}
                wanted |= {f"{moment}/{name}": parameter.shape for moment in MOMENTS}
        shapes = {key: each.shape for key, each in state.items()}
        return shapes == wanted and all(each.dtype == torch.float32 for each in state.values())

    def reset_to(self, weights: Mapping[str, Tensor]) -> None:
        """Takes these weights, with an empty optimiser."""
        self.restore({f"weights/{name}": each for name, each in weights.items()})

    def restore(self, state: dict[str, Tensor]) -> None:
        """Takes the weights and the optimiser from what `state` returned."""
        self._weights_change()
        of_optimiser = {}
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            if part == "weights":
                self._parameters[name].data.copy_(tensor)
            else:
                of_optimiser[key] = tensor
        self._restore_optimiser(of_optimiser)

    def _weights_change(self) -> None:
        self.version += 1
        self.model.forget_weights()

    def _copied_network(self) -> PreTrainedModel:
        """Returns a copy that training leaves alone. The frozen weights are not copied."""
        frozen = {id(each): each for each in self.model.network.parameters() if not each.requires_grad}
        return copy.deepcopy(self.model.network, frozen)

    @abstractmethod
    def _update(self, batch: Sequence[Group], seed: int) -> Update: ...

    @abstractmethod
    def _optimiser_state(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _restore_optimiser(self, state: Mapping[str, Tensor]) -> None: ...
