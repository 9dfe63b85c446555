"""Evaluates on held-out prompts a little at a time, and gives the result's standard error."""

import math
import statistics
import time
from dataclasses import dataclass, field

from dgrpo.node.metrics.evaluation import Evaluable, evaluation_of, held_out_draws
from dgrpo.node.metrics.measures import Evaluation
from dgrpo.node.metrics.samples import HELD_OUT_QUESTIONS, Answer, answer_of
from dgrpo.node.policy.model.model import Tokens

# The first batches say little about the pace, so each is at most this many times all before it.
GROWTH = 4


@dataclass
class IncrementalEvaluation:
    """One evaluation in progress. It keeps its completions from one call to the next."""

    trainer: Evaluable
    _completions: list[Tokens] = field(default_factory=list, init=False)
    _seconds: float = field(default=0.0, init=False)

    def advance(self, deadline: float = math.inf) -> Evaluation | None:
        """Sample until about `deadline`, a `time.monotonic` time. Return the result, or None if unfinished.

        The trainer must hold the same weights in every call.
        """
        rows, seeds = held_out_draws(self.trainer)
        # One completion however late it is, so that every evaluation ends.
        least = 1
        while (done := len(self._completions)) < len(rows):
            if not (count := max(least, self._affordable(len(rows) - done, deadline))):
                return None
            started, least = time.monotonic(), 0
            self._completions += self.trainer.sample(rows[done : done + count], seeds[done : done + count])
            self._seconds += time.monotonic() - started
        return evaluation_of(self.trainer, rows, self._completions)

    def standard_error(self) -> float | None:
        """Return the standard error of a finished evaluation's reward, or None with under two scored prompts.

        Each prompt is one observation, since its completions are not independent.
        """
        trainer, samples, means = self.trainer, self.trainer.manifest.task.eval_samples, []
        for number, row in enumerate(trainer.dataset.held_out):
            own = self._completions[number * samples : (number + 1) * samples]
            rewards = [trainer.score(row, trainer.model.decode_completion(each), each).reward for each in own]
            if scored := [reward for reward in rewards if reward is not None]:
                means.append(statistics.mean(scored))
        return statistics.stdev(means) / len(means) ** 0.5 if len(means) > 1 else None

    def first_answers(self) -> list[Answer]:
        """Return a finished evaluation's first completion of each of the first few prompts."""
        trainer, answers = self.trainer, []
        firsts = self._completions[:: trainer.manifest.task.eval_samples][:HELD_OUT_QUESTIONS]
        for row, tokens in zip(trainer.dataset.held_out, firsts, strict=False):
            text = trainer.model.decode_completion(tokens)
            answers.append(answer_of(row.question, text, trainer.score(row, text, tokens).reward))
        return answers

    def _affordable(self, wanted: int, deadline: float) -> int:
        """Return how many completions to sample next, going by the pace so far."""
        if deadline == math.inf:
            return wanted
        done, seconds_left = len(self._completions), deadline - time.monotonic()
        return min(GROWTH * done, int(done * seconds_left / self._seconds)) if self._seconds else 0
