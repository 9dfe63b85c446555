"""Measures this node's weights on held-out prompts, and keeps the best.

The other members may not be measuring, and wait only for `grace`. So a long measurement is spread over the
gaps between rounds, on a stored copy of the weights.
"""

import logging
import math
import time
from dataclasses import dataclass

from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.daemon.startup import Resources
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.metrics.incremental_evaluation import IncrementalEvaluation
from dgrpo.node.metrics.measures import Evaluation, RoundSummary, merit
from dgrpo.node.metrics.samples import keep_held_out
from dgrpo.node.protocol.chain.amendments import Amendments
from dgrpo.node.round.amending import with_settings
from dgrpo.node.store.best import keep_weights, kept_round, kept_weights
from dgrpo.node.store.files import move_durably
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)

# How much of `grace` a member may spend between two rounds.
GRACE_FRACTION = 0.25
# In the status, beside the first and the best. The ledger has them all.
LATEST_SHOWN = 20


def default_interval(manifest: Manifest, prompts: int) -> int:
    """Return tens of rounds, in which at least ten completions are sampled for each held-out one."""
    return 10 * math.ceil(prompts * manifest.task.eval_samples / manifest.slots)


@dataclass(frozen=True)
class _Challenger:
    round: int
    evaluation: IncrementalEvaluation


class Evaluator:
    def __init__(self, plan: Plan, node: Resources, standing: Standing) -> None:
        self._plan = plan
        self._node = node
        self._standing = standing
        # The latest that the node has seen.
        self.amendments = Amendments(node.genesis.manifest)
        self._file = plan.home.challenger_file
        trainer, prompts = node.trainer, len(node.trainer.dataset.held_out)
        self._enabled = plan.evaluate and prompts > 0
        given = plan.evaluate_every
        self._every = default_interval(trainer.manifest, prompts) if given is None else given
        self._rewards: dict[int, float | None] = {}
        self._best = kept_round(plan.home.best_file)
        self._challenger: _Challenger | None = None
        for round_number, stored in node.ledger.evaluations().items():
            self._note(round_number, Evaluation.model_validate_json(stored))

    async def on_start(self, round_number: int) -> None:
        """Take up a measurement that a crash cut short, and measure round 0."""
        left_over = kept_round(self._file)
        if left_over is not None and left_over in self._rewards:
            self._settle(left_over)
        elif left_over is not None and self._enabled:
            await self._challenge(left_over)
        if round_number == 0 and self._node.genesis.founder == self._node.key.peer_id:
            await self.measure(0)
        elif round_number == 0 or self._is_due(round_number):
            # A joiner catches up first.
            await self._begin(round_number)

    async def after_round(self, round_number: int) -> None:
        """Go on measuring for a part of `grace`, and begin a measurement if one is due."""
        if not (self._challenger or self._is_due(round_number)):
            return
        # The summaries of later rounds are there when a resumed node trains on its own ledger again.
        stored, *later = self._node.ledger.summaries(after=round_number - 1)
        own = RoundSummary.model_validate_json(stored).senders.get(self._node.key.peer_id)
        if own is None or own.missing or not own.completions:
            # It is catching up, was late as it is, or has no share and so is not waited for.
            return
        deadline = time.monotonic() + GRACE_FRACTION * self._node.trainer.manifest.grace
        if not later:
            await self._advance(round_number, deadline)
        if not self._is_due(round_number):
            return
        if self._challenger and not later:
            log.info("round %d is not measured, as round %d still is", round_number, self._challenger.round)
        elif await self._begin(round_number) and not later:
            await self._advance(round_number, deadline)

    async def on_stop(self, round_number: int) -> None:
        """Measure the last round, after any that is still being measured."""
        if not self._enabled or (round_number in self._rewards and not self._challenger):
            return
        log.info(
            "measuring round %d on held-out prompts before stopping; a second Ctrl-C leaves that to `export`",
            round_number,
        )
        try:
            await self.measure(round_number)
        except (Halt, InputError) as error:
            if round_number == self._plan.rounds:
                raise
            # After a failure, a service manager would start a node that was asked to stop.
            log.warning("round %d is left unmeasured: %s", round_number, error)

    async def measure(self, round_number: int) -> None:
        """Measure a round to the end, however long that takes. The trainer must hold its weights."""
        if self._challenger and self._challenger.round > round_number:
            # The node has rolled back.
            self._drop()
        await self._advance(round_number, math.inf)
        if await self._begin(round_number):
            await self._advance(round_number, math.inf)

    def _is_due(self, round_number: int) -> bool:
        return self._enabled and self._every > 0 and round_number % self._every == 0

    async def _begin(self, round_number: int) -> bool:
        node = self._node
        if not self._enabled or self._challenger or round_number in self._rewards:
            return False
        weights = node.trainer.learner.weights()
        await node.worker.run(keep_weights, self._file, node.genesis.swarm, round_number, weights)
        await self._challenge(round_number)
        return True

    async def _challenge(self, round_number: int) -> None:
        """Set out to measure a round at its own length, whatever the founder amends meanwhile."""
        settings = self.amendments.in_round(round_number).settings
        trainer = await self._node.worker.run(with_settings, self._node.trainer, settings)
        self._challenger = _Challenger(round_number, IncrementalEvaluation(trainer))

    async def _advance(self, held_round: int, deadline: float) -> None:
        if not (challenger := self._challenger):
            return
        job = challenger.evaluation.advance if challenger.round == held_round else self._advance_from_file
        activity = f"measuring round {challenger.round} on held-out prompts"
        try:
            with self._standing.doing(activity), self._standing.stopwatch.paused():
                evaluation = await self._node.worker.run(job, deadline)
        except Halt as error:
            if deadline == math.inf and challenger.round == held_round:
                raise
            # Training does not depend on one that is made on the side.
            log.warning("round %d is left unmeasured: %s", challenger.round, error)
            self._drop()
            return
        if evaluation:
            answers = await self._node.worker.run(challenger.evaluation.first_answers)
            keep_held_out(self._node.ledger, challenger.round, answers)
            self._node.ledger.record_evaluation(challenger.round, evaluation.model_dump_json())
            self._challenger, self._rewards[challenger.round] = None, evaluation.reward
            self._settle(challenger.round)
            self._note(challenger.round, evaluation)
            best = ", the best so far" if 0 < challenger.round == self._best else ""
            log.info("held-out reward after round %d: %.3f%s", challenger.round, evaluation.reward or 0, best)

    def _advance_from_file(self, deadline: float) -> Evaluation | None:
        challenger, learner = self._challenger, self._node.trainer.learner
        assert challenger
        weights = kept_weights(self._file, self._node.genesis.swarm, challenger.round, learner.weights())
        with learner.borrowing(weights):
            return challenger.evaluation.advance(deadline)

    def _settle(self, challenger: int) -> None:
        last_good = math.inf if self._standing.halted_at is None else self._standing.halted_at
        best = self._best
        if best is not None and best <= last_good and self._merit(best) > self._merit(challenger):
            self._file.unlink()
        else:
            move_durably(self._file, self._plan.home.best_file)
            self._best = challenger

    def _drop(self) -> None:
        self._challenger = None
        self._file.unlink(missing_ok=True)

    def _merit(self, round_number: int) -> tuple[float, int]:
        return merit(round_number, self._rewards.get(round_number))

    def _note(self, round_number: int, evaluation: Evaluation) -> None:
        self._rewards[round_number] = evaluation.reward
        self._node.reporter.evaluation(round_number, evaluation)
        shown = self._standing.held_out | {round_number: evaluation}
        rounds = sorted(shown)
        kept = {rounds[0], *rounds[-LATEST_SHOWN:], round_number, self._best, max(rounds, key=self._merit)}
        self._standing.held_out = {each: shown[each] for each in rounds if each in kept}
