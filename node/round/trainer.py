"""Everything that one member trains with. It computes, so the daemon calls it off the event loop."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dgrpo.node.errors import InputError
from dgrpo.node.metrics.alarm import AlarmWatch
from dgrpo.node.metrics.measures import Evidence
from dgrpo.node.policy.model.model import Model, Tokens
from dgrpo.node.policy.sampling.engines import Sampler
from dgrpo.node.policy.sampling.sampler import Request
from dgrpo.node.policy.training.learner import Learner
from dgrpo.node.round.reward_watch import RewardWatch
from dgrpo.node.store.sum_cache import SumCache
from dgrpo.node.swarm.deal import Slot
from dgrpo.node.swarm.manifest import SEED_DEFENSE, Manifest
from dgrpo.node.swarm.records import Completion, Score
from dgrpo.node.tasks.dataset import Dataset
from dgrpo.node.tasks.function_task import FunctionTask
from dgrpo.node.tasks.task import RewardOutOfRange, Row, Task

if TYPE_CHECKING:
    from dgrpo.node.round.batching import AgreedPass, Entry
    from dgrpo.node.round.drills import Attack, Defense, DefenseContext
    from dgrpo.node.round.shared_round import SharedRound

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    manifest: Manifest
    task: Task
    dataset: Dataset
    model: Model
    learner: Learner
    sampler: Sampler
    # Of the model, tokenizer, chat template and data set, as loaded here.
    digests: Mapping[str, str]
    # `manifest` is this one with the `amended` settings.
    founding: Manifest
    amended: Mapping[str, Any] = field(default_factory=dict)
    # The longest completion that the sampler's engine was started for.
    most_drafted: float = math.inf
    # The digests of its reward files and the versions of its plug-ins.
    code: Mapping[str, str] = field(default_factory=dict)
    defenses: Mapping[str, "Defense"] = field(default_factory=dict)
    defense_context: "DefenseContext | None" = None
    # Every installed attack, to measure its success with. Running one is a member's own choice.
    attacks: Mapping[str, "Attack"] = field(default_factory=dict)
    # The passes that have been agreed in a round that is not over.
    open_passes: list["AgreedPass"] = field(default_factory=list)
    # Its update, if that is shared and has begun; the latest sums; and what this member has sampled in it.
    shared_round: "SharedRound | None" = None
    sums: SumCache = field(default_factory=SumCache)
    own_samples: set[tuple[Slot, Completion]] = field(default_factory=set)
    # The accepted completions of the last round applied.
    last_entries: Sequence["Entry"] = ()
    rounds_without_signal: int = 0
    reward_watch: RewardWatch = field(default_factory=RewardWatch)
    # The completions in a row on which a reviewer has reached no verdict.
    unjudged_in_a_row: int = 0
    # The kinds of error from the reward that have been logged.
    reward_errors: set[type[Exception]] = field(default_factory=set)
    # For the last `length.window` rounds, by defense.
    evidence: deque[dict[str, Evidence]] = field(init=False)
    watch: AlarmWatch = field(init=False)

    def __post_init__(self) -> None:
        self.watch = AlarmWatch(self.manifest)
        self.evidence = deque(maxlen=self.manifest.length.window)

    @property
    def checks_in_pieces(self) -> bool:
        """Whether a shared update also checks and scores the text, as honest members cannot differ on it."""
        return self.manifest.defenses == [SEED_DEFENSE] and not getattr(self.task, "times_out", False)

    def forget_evidence_before(self, round_number: int, *, anchored: bool) -> None:
        """Clear the defenses' evidence wherever a joiner may start, as it must reach the same verdicts."""
        if not self.manifest.heterogeneous and (
            anchored or (round_number - 1) % self.manifest.snapshot_every == 0
        ):
            self.evidence.clear()

    def hang(self) -> str | None:
        """Return what a reward or a defense has long been waiting for, if any has. Any thread may ask."""
        watched = (self.reward_watch, *self.defenses.values())
        return next(filter(None, (each.hang() for each in watched if hasattr(each, "hang"))), None)

    def row(self, number: int) -> Row:
        return self.dataset.training[number]

    def prompts(self, rows: Sequence[Row]) -> list[Tokens]:
        encoded = {row: self.model.encode_prompt(self.task.prompt(row)) for row in dict.fromkeys(rows)}
        return [encoded[row] for row in rows]

    def requests(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Request]:
        return [Request(prompt, seed) for prompt, seed in zip(self.prompts(rows), seeds, strict=True)]

    def sample(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Tokens]:
        return [each.tokens for each in self.sampler.draw(self.requests(rows, seeds))]

    def complete(self, row_numbers: Sequence[int], seeds: Sequence[int]) -> list[Completion]:
        """Sample one completion for each row and seed."""
        drawn = self.sampler.draw(self.requests([self.row(number) for number in row_numbers], seeds))
        return [
            Completion(number, self.model.decode_completion(each.tokens), *each)
            for number, each in zip(row_numbers, drawn, strict=True)
        ]

    def reward(self, row: Row, text: str, *, held_out: bool = False) -> float | None:
        """Return the reward, or None if the task gives no number. Only held-out samples may raise."""
        return self.score(row, text, held_out=held_out).reward

    def score(self, row: Row, text: str, tokens: Tokens = (), *, held_out: bool = False) -> Score:
        """Return the reward with its parts. Without `tokens`, a reward that reads them gets the text's."""
        try:
            with self.reward_watch.scoring(row):
                if isinstance(self.task, FunctionTask):
                    tokens = tokens or self.model.encode_completion(text, self.manifest.sampling.max_tokens)
                    return self.task.score(row, text, tokens)
                reward = float(self.task.reward(row, self.model.replies.scored(text)))
        except Exception as error:
            if held_out and isinstance(error, RewardOutOfRange):
                raise
            self._warn_once(error)
            return Score(None)
        return Score(reward if math.isfinite(reward) else None)

    def start_scoring(self, replies: Iterable[tuple[Row, str, Tokens]]) -> None:
        """Set async reward functions going on all the replies that `score` will be asked for next."""
        if isinstance(self.task, FunctionTask):
            self.task.start_scoring(replies)

    def _warn_once(self, error: Exception) -> None:
        if type(error) not in self.reward_errors:
            self.reward_errors.add(type(error))
            cause = error if isinstance(error, InputError) else f"the reward function raised {error!r:.200}"
            log.warning(
                "%s; such completions are left out and counted as unscored, with no more warnings", cause
            )
