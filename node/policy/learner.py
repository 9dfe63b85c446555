"""The GRPO update."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256

import torch
from torch import Tensor

from dgrpo.node.grpo.advantages import group_advantages
from dgrpo.node.grpo.objective import clipped_loss, kl_estimate, sequence_mean_weights
from dgrpo.node.policy.model import Model, Tokens
from dgrpo.node.policy.packing import Episode, MicroBatch, completion_logits, pack
from dgrpo.node.policy.prefills import PASS_TOKENS
from dgrpo.node.swarm.manifest import GrpoSettings

# A new Adam takes a full step on a gradient that is only rounding error, and members round differently.
# So a restarted one begins as if it had seen an even gradient of this norm.
RESTART_FLOOR = 0.1


@dataclass(frozen=True)
class Group:
    prompt: Tokens
    completions: tuple[Tokens, ...]
    rewards: tuple[float, ...]


@dataclass(frozen=True)
class Update:
    groups_with_signal: int = 0
    steps: int = 0
    # Steps left out because their gradient was not finite.
    skipped_steps: int = 0
    loss: float = 0.0
    gradient_norm: float = 0.0


class Learner:
    def __init__(self, model: Model, settings: GrpoSettings, temperature: float) -> None:
        self.model = model
        self._settings = settings
        self._temperature = temperature
        self._parameters = dict(model.network.named_parameters())
        self.optimiser = torch.optim.Adam(self._parameters.values(), lr=settings.lr)
        self._reference = replace(model, network=copy.deepcopy(model.network)) if settings.kl else None

    def update(self, batch: Sequence[Group]) -> Update:
        if self._settings.min_probability:
            batch = without_foreign_losers(
                self.model, batch, self._settings.min_probability, self._temperature
            )
        self.model.prefills.clear()
        # A completion that was sampled several times is computed once, and counts that many times.
        copies: Counter[tuple[Episode, float]] = Counter()
        groups_with_signal = 0
        for group in batch:
            advantages_G = group_advantages(torch.tensor(group.rewards, dtype=torch.float64))
            groups_with_signal += bool(advantages_G.any())
            # Without a KL term, a group of equal rewards adds nothing to the gradient.
            if advantages_G.any() or self._reference:
                group_episodes = (Episode(group.prompt, completion) for completion in group.completions)
                copies.update(zip(group_episodes, advantages_G.tolist(), strict=True))
        if not copies:
            return Update()

        episodes, advantages = zip(*copies, strict=True)
        counts = list(copies.values())
        micro_batches = pack(self.model, episodes, self._settings.micro_batch_tokens)
        sequences = sum(len(group.completions) for group in batch)
        with torch.no_grad():
            references = [
                self._logprobs(self._reference, episodes, micro) if self._reference else None
                for micro in micro_batches
            ]
        sampled_with: dict[int, Tensor] = {}
        steps, loss, norm = 0, 0.0, 0.0
        for _ in range(self._settings.updates):
            loss = 0.0
            for number, (micro, reference_T) in enumerate(zip(micro_batches, references, strict=True)):
                lengths_S = self.model.tensor([len(episodes[index].completion) for index in micro.order])
                advantages_S = self.model.tensor([advantages[index] for index in micro.order])
                counts_S = self.model.tensor([counts[index] for index in micro.order])
                logprobs_T = self._logprobs(self.model, episodes, micro)
                # The first pass runs on the weights that sampled the batch.
                old_T = sampled_with.setdefault(number, logprobs_T.detach())
                advantages_T = advantages_S.repeat_interleave(lengths_S)
                losses_T = clipped_loss(logprobs_T, old_T, advantages_T, self._settings.clip)
                if reference_T is not None:
                    losses_T = losses_T + self._settings.kl * kl_estimate(logprobs_T, reference_T)
                micro_loss = (losses_T * sequence_mean_weights(lengths_S, counts_S, sequences)).sum()
                micro_loss.backward()
                loss += micro_loss.item()
            if (stepped := self._step()) is not None:
                steps, norm = steps + 1, stepped
        return Update(groups_with_signal, steps, self._settings.updates - steps, loss, norm)

    def weights_digest(self) -> bytes:
        return tensors_digest(self._parameters.items())

    def optimiser_digest(self) -> bytes:
        return tensors_digest(self._optimiser_state().items())

    def weights(self) -> dict[str, Tensor]:
        """The trainable tensors themselves, not copies."""
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def state(self) -> dict[str, Tensor]:
        return {f"weights/{name}": each for name, each in self.weights().items()} | self._optimiser_state()

    def restart_from(self, weights: Mapping[str, Tensor], floor: float = RESTART_FLOOR) -> None:
        """With a new optimiser, which every member can make without taking anyone's word."""
        _, decay = self.optimiser.defaults["betas"]
        second_moment = (1 - decay) * floor**2 / sum(each.numel() for each in weights.values())
        state: dict[str, Tensor] = {}
        for name, each in weights.items():
            state |= {f"weights/{name}": each, f"step/{name}": torch.tensor(0.0)}
            # Expanded, so that only `restore` makes the copy.
            for moment, value in (("exp_avg", 0.0), ("exp_avg_sq", second_moment)):
                state[f"{moment}/{name}"] = torch.tensor(value).expand(each.shape)
        self.restore(state)

    @contextmanager
    def borrowing(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        own = self.weights()
        try:
            for name, parameter in self._parameters.items():
                parameter.data = weights[name].to(parameter.device)
            yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.data = own[name]

    def fits(self, state: Mapping[str, Tensor]) -> bool:
        """A digest covers only values and shapes, so a peer's names and types are checked apart."""
        wanted = {}
        for name, parameter in self._parameters.items():
            wanted[f"weights/{name}"] = parameter.shape
            if f"step/{name}" in state:
                wanted[f"step/{name}"] = torch.Size()
                wanted |= {f"{moment}/{name}": parameter.shape for moment in ("exp_avg", "exp_avg_sq")}
        shapes = {key: each.shape for key, each in state.items()}
        return shapes == wanted and all(each.dtype == torch.float32 for each in state.values())

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.prefills.clear()
        places = {name: place for place, name in enumerate(self._parameters)}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            if part == "weights":
                self._parameters[name].data.copy_(tensor)
            else:
                moments.setdefault(places[name], {})[part] = tensor.clone(
                    memory_format=torch.contiguous_format
                )
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})

    def _logprobs(self, model: Model, episodes: Sequence[Episode], micro: MicroBatch) -> Tensor:
        logits_TV, targets_T = completion_logits(model, episodes, micro)
        return (logits_TV.float() / self._temperature).log_softmax(-1).gather(1, targets_T[:, None])[:, 0]

    def _step(self) -> float | None:
        """The gradient's norm, or None if it was not finite and so was not applied."""
        limit = self._settings.max_grad_norm or torch.inf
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


@torch.no_grad()
def without_foreign_losers(
    model: Model, batch: Sequence[Group], min_probability: float, temperature: float
) -> list[Group]:
    """Pushing down what the model would never write has no end, and drags down the text around it."""
    losers = [
        Episode(group.prompt, completion)
        for group in batch
        for completion, reward in zip(group.completions, group.rewards, strict=True)
        if reward < max(group.rewards)
    ]
    episodes, foreign = list(dict.fromkeys(losers)), set()
    for micro in pack(model, episodes, PASS_TOKENS):
        logits_TV, targets_T = completion_logits(model, episodes, micro)
        chances_T = (logits_TV.float() / temperature).softmax(-1).gather(1, targets_T[:, None])[:, 0]
        each_chances = chances_T.split([len(episodes[index].completion) for index in micro.order])
        foreign |= {
            episodes[index]
            for index, chances in zip(micro.order, each_chances, strict=True)
            if chances.min() < min_probability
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


def state_digests(state: Mapping[str, Tensor]) -> bytes:
    """Of the weights, then of the optimiser."""
    weights = {key: each for key, each in state.items() if key.startswith("weights/")}
    return tensors_digest(weights.items()) + tensors_digest(
        each for each in state.items() if each[0] not in weights
    )


def tensors_digest(tensors: Iterable[tuple[str, Tensor]]) -> bytes:
    """Over values and shapes. Names only fix the order, since transformers has renamed them before."""
    digest = sha256()
    for _, tensor in sorted(tensors, key=lambda named: named[0]):
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()
