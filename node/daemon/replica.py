"""This node's copy of the model, kept in step with its ledger."""

import logging
import time
from collections.abc import Callable

from dgrpo.node.daemon.checker import Checker
from dgrpo.node.daemon.monitor import Monitor
from dgrpo.node.daemon.worker import Worker
from dgrpo.node.round.batching import Pass
from dgrpo.node.round.checking import checking_as
from dgrpo.node.round.drills import Attack
from dgrpo.node.round.measures import Evaluation, RoundSummary
from dgrpo.node.round.measuring import evaluate
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_round
from dgrpo.node.store.checkpoint import Checkpoint, load_checkpoint, save_checkpoint, unusable
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import Ledger
from dgrpo.node.swarm.blocks import Commit
from dgrpo.node.swarm.chain import Chain
from dgrpo.node.swarm.identity import PeerId, short

log = logging.getLogger(__name__)

CHECKPOINT_EVERY = 300.0


class Replica:
    def __init__(
        self,
        trainer: Trainer,
        attack: Attack | None,
        worker: Worker,
        home: Home,
        ledger: Ledger,
        monitor: Monitor,
        on_round: Callable[[RoundSummary], None],
    ) -> None:
        self.trainer = trainer
        self._checking = checking_as(trainer, attack)
        self.worker = worker
        self._home = home
        self._ledger = ledger
        self._monitor = monitor
        self._on_round = on_round
        self._saved_round, self._saved_at = 0, time.monotonic()
        self._diverged: set[PeerId] = set()
        # Of the round that is open.
        self._passes: list[Pass] = []
        # The last round applied, and the weights after it.
        self.round = 0
        self.weights_digest = b""
        # How fast it last sampled.
        self.seconds_per_slot = 0.0

    async def restore(self, swarm: bytes, last_agreed: int) -> None:
        for round_number, stored in self._ledger.evaluations().items():
            self._monitor.held_out[round_number] = Evaluation.model_validate_json(stored)
        self._saved_round = await self.worker.run(self._load, swarm, last_agreed)
        for stored in self._ledger.summaries():
            summary = RoundSummary.model_validate_json(stored)
            self._monitor.count(summary)
            if summary.round <= self._saved_round:
                self.trainer.evidence.append(summary.evidence)
        self._reach(self._saved_round, await self.worker.run(self.trainer.learner.weights_digest))

    def checker(self, chain: Chain) -> Checker:
        return Checker(self._checking, self.worker, chain.deal(len(self.trainer.dataset.training)))

    async def apply(self, chain: Chain, commit: Commit, checker: Checker) -> None:
        """`chain` is as it stood before the commit. The update waits for the round's last pass."""
        round_number = chain.height.round
        if not self.trainer.manifest.heterogeneous:
            self._compare_weights(commit)
        findings = chain.findings(commit.block)
        outcomes = await checker.for_update(findings.outcomes, commit.contributions)
        bodies = {contribution.signer: contribution.body for contribution in commit.contributions}
        self._passes.append(Pass(checker.deal, outcomes, bodies, findings.strikes))
        if not chain.ends_round(findings.outcomes):
            return
        self._monitor.doing(f"updating on round {round_number}")
        passes, self._passes = self._passes, []
        summary = await self.worker.run(apply_round, self.trainer, round_number, passes)
        self._ledger.record_summary(round_number, summary.model_dump_json())
        self._monitor.count(summary)
        self._reach(round_number, bytes.fromhex(summary.weights_digest))
        self._on_round(summary)
        if time.monotonic() - self._saved_at >= CHECKPOINT_EVERY:
            await self.save(chain.genesis.swarm)

    async def evaluate(self) -> None:
        if self.round not in self._monitor.held_out and self.trainer.dataset.held_out:
            self._monitor.doing("measuring on held-out prompts")
            evaluation = await self.worker.run(evaluate, self.trainer)
            self._ledger.record_evaluation(self.round, evaluation.model_dump_json())
            self._monitor.held_out[self.round] = evaluation
            log.info("held-out reward after round %d: %.3f", self.round, evaluation.reward or 0)

    async def save(self, swarm: bytes) -> None:
        if self.round > self._saved_round:
            await self.worker.run(self._save, swarm)
            self._saved_round, self._saved_at = self.round, time.monotonic()

    def _reach(self, round_number: int, weights_digest: bytes) -> None:
        self.round, self.weights_digest = round_number, weights_digest
        self._monitor.round, self._monitor.weights_digest = round_number, weights_digest.hex()

    def _compare_weights(self, commit: Commit) -> None:
        reported = commit.block.reported
        differing = {
            peer for peer, report in reported.items() if report.weights_digest != self.weights_digest
        }
        if news := differing - self._diverged:
            log.warning(
                "the weights of %s differ from this node's; equal weights need like hardware, "
                "software and --threads",
                ", ".join(map(short, sorted(news))),
            )
        self._diverged |= differing

    def _digests(self) -> bytes:
        return self.trainer.learner.weights_digest() + self.trainer.learner.optimiser_digest()

    def _save(self, swarm: bytes) -> None:
        checkpoint = Checkpoint(swarm, self.round, self._digests(), self.trainer.learner.state())
        save_checkpoint(self._home.checkpoint_file, checkpoint)

    def _load(self, swarm: bytes, last_agreed: int) -> int:
        path = self._home.checkpoint_file
        if (checkpoint := load_checkpoint(path)) is None:
            return 0
        if checkpoint.swarm != swarm or checkpoint.round > last_agreed:
            raise unusable(path, "does not belong to this ledger")
        try:
            self.trainer.learner.restore(checkpoint.tensors)
        except (KeyError, RuntimeError):
            raise unusable(path, "does not fit the model") from None
        if self._digests() != checkpoint.digests:
            raise unusable(path, "is damaged")
        return checkpoint.round
