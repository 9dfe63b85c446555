"""Measures this node's weights on held-out prompts."""

import logging

from dgrpo.node.daemon.monitor import Monitor
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.startup import Member
from dgrpo.node.round.measures import Evaluation
from dgrpo.node.round.measuring import evaluate

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, plan: Plan, member: Member, monitor: Monitor) -> None:
        self._plan = plan
        self._member = member
        self._monitor = monitor
        for round_number, stored in member.ledger.evaluations().items():
            monitor.held_out[round_number] = Evaluation.model_validate_json(stored)

    async def on_start(self, round_number: int) -> None:
        if round_number == 0:
            await self.measure(round_number)

    async def after_round(self, round_number: int) -> None:
        if self._plan.evaluate_every and round_number % self._plan.evaluate_every == 0:
            await self.measure(round_number)

    async def on_stop(self, round_number: int) -> None:
        if round_number == self._plan.rounds:
            await self.measure(round_number)

    async def measure(self, round_number: int) -> None:
        """The trainer must hold that round's weights."""
        member, held_out = self._member, self._monitor.held_out
        if self._plan.evaluate and round_number not in held_out and member.trainer.dataset.held_out:
            self._monitor.doing("measuring on held-out prompts")
            evaluation = await member.worker.run(evaluate, member.trainer)
            member.ledger.record_evaluation(round_number, evaluation.model_dump_json())
            held_out[round_number] = evaluation
            log.info("held-out reward after round %d: %.3f", round_number, evaluation.reward or 0)
