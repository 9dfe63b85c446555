"""This node's copy of the model, and the jobs that a member has it do."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dgrpo.node.daemon.evaluating import Evaluator
from dgrpo.node.daemon.notebook import Notebook
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.speedometer import Speedometer
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.daemon.startup import Resources
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.metrics.measures import Phase, RoundSummary
from dgrpo.node.protocol import jobs
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.pieces import Piece
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.effects import Prune
from dgrpo.node.protocol.jobs import Checked, Computed, ModelState, Sampled
from dgrpo.node.protocol.messages.blobs import ANCHOR, ORIGIN, anchor_name, snapshot_name
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.round import resuming
from dgrpo.node.round.amending import follow, with_settings
from dgrpo.node.round.anchors import measure_anchor, write_anchor
from dgrpo.node.round.checker import Checker
from dgrpo.node.round.contributing import contribute
from dgrpo.node.round.drift import drift_between, drift_probe
from dgrpo.node.round.fixed_costs import spending
from dgrpo.node.round.shared_round import SharedRound, shared_round
from dgrpo.node.round.updating import abandon_round, apply_commit, at_round_start
from dgrpo.node.store.blob_store import BlobStore
from dgrpo.node.store.files import move_durably, replacing
from dgrpo.node.store.local import Retention
from dgrpo.node.store.metrics_file import append_metrics
from dgrpo.node.store.retention import prune, served_names
from dgrpo.node.store.set_aside import prune_set_aside, set_files_aside
from dgrpo.node.store.sum_cache import SumCache
from dgrpo.node.swarm.deal import round_slots
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Verdict

log = logging.getLogger(__name__)

CHECKPOINT_EVERY = 300.0
# The phase of a round that each job's time is put down to.
PHASES: dict[type, Phase] = {
    jobs.Sample: "sampling",
    jobs.Check: "checking",
    jobs.Validate: "checking",
    jobs.ComputePieces: "pieces",
    jobs.Recompute: "catching up",
    jobs.SpotCheck: "spot check",
    jobs.Apply: "updating",
}


class Replica:
    def __init__(
        self, plan: Plan, node: Resources, standing: Standing, on_round: Callable[[RoundSummary], None]
    ) -> None:
        node.trainer.sums = SumCache(node.hooks.served)
        self.files = BlobStore(plan.home.weights_folder, node.trainer.sums)
        self._home = plan.home
        self._node = node
        self._trainer = node.trainer
        self._run = node.worker.run
        self._standing = standing
        self._on_round = on_round
        self._retention = _reaching_last_good(plan.retention, node.trainer.manifest)
        self._evaluator = Evaluator(plan, node, standing)
        self._speedometer = Speedometer(node.trainer)
        self._notebook = Notebook(node.ledger, standing)
        self._model = ModelState(0, b"")
        self._saved_round, self._saved_at = 0, time.monotonic()
        self._is_closed = False
        # Of the latest pass. Only the worker's thread touches them.
        self._checker: Checker | None = None
        self._own_probe: tuple[float, ...] | None = None
        self._spot_check: Callable[[], str] | None = None

    async def restore(self) -> ModelState:
        """Load the latest weights from which the ledger leads on, and serve the files that peers may want."""
        ledger, genesis = self._node.ledger, self._node.genesis
        if (path := self._home.false_sum_file).exists():
            raise Halt(f"{path.read_text(encoding='utf-8')}. To go on all the same, delete {path}")
        chain = ledger.chain(genesis)
        self._evaluator.amendments = chain.amendments
        self._standing.first_round, self._standing.halted_at = ledger.first_round(), chain.halted_at
        rounds = range(max(0, ledger.first_round() - 1), chain.height.round)
        self._saved_round = await self._run(
            resuming.resume, self._trainer, self._home, genesis, rounds, ledger.sync_points()
        )
        for summary in map(RoundSummary.model_validate_json, ledger.summaries()):
            self._standing.count(summary)
            self._node.reporter.round(summary)
            self._notebook.note_strikes(summary)
            if summary.round <= self._saved_round:
                resuming.recall_evidence(self._trainer, summary)
        await self._reach(self._saved_round)
        if self._trainer.manifest.alarm.action == "halt" and not self._model.round:
            await self._save_snapshot()
        # Any anchor may be one that this node has offered or vouched for in the open round.
        adopted = {each.file for each in ledger.sync_points()}
        offered = {path.name for path in self.files.folder.glob(f"{ANCHOR}*.gz")} - adopted
        for name in (
            ORIGIN,
            *offered,
            *served_names(ledger, self.files, self._retention, self._home.invited_round()),
        ):
            await self._run(self.files.serve, name)
        return self._model

    async def do(self, job: jobs.Job[Any]) -> object:
        """Do a job that needs the model, and return its result."""
        with self._standing.stopwatch.timing(PHASES.get(type(job))):
            return await self._do(job)

    async def _do(self, job: jobs.Job[Any]) -> object:
        match job:
            case jobs.Sample(chain):
                return await self._run(self._sample, chain)
            case jobs.TimeSampling(slots, chain):
                with self._standing.doing("timing this machine"):
                    return await self._run(self._time_sampling, slots, chain)
            case jobs.Check(chain, contribution):
                return await self._run(self._verdict, chain, contribution)
            case jobs.ComputePieces(chain):
                return await self._run(self._compute, chain)
            case jobs.Recompute(piece):
                return Checked(await self._run(lambda: self._shared_round().error(piece, self._node.hooks)))
            case jobs.KeepForSpotCheck(piece) if self._node.hooks.objects_to_results:
                await self._run(self._keep_for_spot_check, piece)
            case jobs.SpotCheck():
                return Checked(await self._run(self._run_spot_check))
            case jobs.MeasureDrift(chain, contributions):
                return await self._run(self._drift, chain, contributions)
            case jobs.MeasureAnchor(blob):
                self.files.blobs[anchor_name(blob)] = blob
                return await self._run(measure_anchor, self._trainer, self.files, blob, self._node.hooks)
            case jobs.Validate(chain, block, contributions, takes_rewards):
                error = await self._run(
                    lambda: self._checker_of(chain).validation_error(block, contributions, takes_rewards)
                )
                return Checked(error)
            case jobs.Apply(chain, commit):
                return await self._apply(chain, commit)
            case jobs.CheckDownload():
                return await self._run(self._check_download, job)
            case jobs.SetAside():
                await self._set_aside()
            case jobs.Load():
                return await self._load(job)
            case jobs.RollBack(round_number):
                return await self._roll_back(round_number)
            case jobs.Open() if self._standing.halted_at is None:
                await self._evaluator.on_start(self._model.round)
            case jobs.Close():
                await self._close()
        return True

    async def measure_last_round(self, *, was_put_out: bool = False) -> None:
        """Measure the weights that the member ended on. One that the swarm put out has yet to save them."""
        # A halt's rollback has measured its round, and a node that was stopped while it started has no last.
        if self._standing.halted_at is None and (self._is_closed or was_put_out):
            self._standing.is_stopping = True
            await self._close()
            await self._evaluator.on_stop(self._model.round)

    async def _close(self) -> None:
        """Go back to the last whole round, and save it."""
        self._notebook.flush()
        await self._run(abandon_round, self._trainer)
        await self._save_checkpoint()
        self._is_closed = True

    def bar_restart(self, reason: str) -> None:
        with replacing(self._home.false_sum_file) as draft:
            draft.write_text(reason, encoding="utf-8")

    def prune(self, due: Prune) -> None:
        prune(self._node.ledger, self.files, self._retention, due, self._home.invited_round())
        self._standing.first_round = self._node.ledger.first_round()

    async def _set_aside(self) -> None:
        """Keep the rounds that this node has checked, and the weights after them, before a skip."""
        ledger, round_number = self._node.ledger, self._model.round
        if round_number < max(1, ledger.first_round()):
            return
        kept = await self._run(set_files_aside, self._home, ledger.sync_points(), round_number)
        await self._run(self._save, kept.checkpoint_file)
        # Last, so that a folder with a ledger is whole.
        ledger.copy_to(kept.ledger_file)
        await self._run(prune_set_aside, self._home, self._retention, self._node.key.peer_id)
        if self._retention.rounds:
            log.info("the rounds up to %d and their weights are set aside in %s", round_number, kept.folder)
        else:
            log.warning(
                "no peer gives round %d, so this ledger cannot have every round; those up to %d are in %s",
                round_number + 1,
                round_number,
                kept.folder,
            )

    def _checker_of(self, chain: Chain) -> Checker:
        if self._checker is None or self._checker.chain is not chain:
            follow(self._trainer, chain.amendments.settings)
            if chain.amendments.next_number > self._evaluator.amendments.next_number:
                self._evaluator.amendments = chain.amendments
            self._checker, self._own_probe = Checker(self._trainer, chain, self._node.hooks), None
        return self._checker

    def _sample(self, chain: Chain) -> Sampled:
        me, hooks, checker = self._node.key.peer_id, self._node.hooks, self._checker_of(chain)
        with spending(self._trainer) as spent:
            completions = contribute(self._trainer, checker.deal[me], hooks)
        self._speedometer.sampled(checker.deal[me], completions, spent.busy)
        checker.note_own(me, completions)
        probe = hooks.claimed_probe(self._trainer, self._probe(chain) if chain.measures_drift else ())
        anchor = write_anchor(self._trainer, self.files, hooks) if chain.anchor_source == me else None
        return Sampled(completions, spent.wall, probe, anchor)

    def _verdict(self, chain: Chain, contribution: Signed) -> Verdict:
        checker, me = self._checker_of(chain), self._node.key.peer_id
        if contribution.signer != me or checker.defers:
            return checker.verdict(contribution)
        with self._speedometer.checking_own(len(checker.deal[me])):
            return checker.verdict(contribution)

    def _compute(self, chain: Chain) -> Computed:
        assert chain.sharing
        me, started = self._node.key.peer_id, time.monotonic()
        pieces = chain.sharing.pieces_of(me)
        with self._speedometer.computing(pieces, chain.sharing.step):
            results = [self._shared_round().signed_result(each, me, self._node.hooks) for each in pieces]
        return Computed(results, time.monotonic() - started)

    def _shared_round(self) -> SharedRound:
        return shared_round(self._trainer, self._model.round + 1)

    def _keep_for_spot_check(self, piece: Piece) -> None:
        self._spot_check = self._shared_round().spot_check(piece, self._node.hooks)

    def _run_spot_check(self) -> str:
        check, self._spot_check = self._spot_check, None
        if error := check() if check else "":
            self.bar_restart(error)
        return error

    def _time_sampling(self, slots: int, chain: Chain) -> float:
        trainer = with_settings(self._trainer, chain.amendments.settings)
        manifest, started = trainer.manifest, time.monotonic()
        # Slots of the first round, spread over the groups as a share would be.
        every = round_slots(manifest, 1, len(trainer.dataset.training))
        step = manifest.slots // slots if manifest.topology == "horizontal" else 1
        contribute(trainer, tuple(every[::step][:slots]))
        return time.monotonic() - started

    def _probe(self, chain: Chain) -> tuple[float, ...]:
        self._checker_of(chain)
        if self._own_probe is None:
            self._own_probe = drift_probe(self._trainer, chain.height.round)
        return self._own_probe

    def _drift(self, chain: Chain, contributions: Sequence[Signed]) -> dict[PeerId, float]:
        own = self._probe(chain)
        gaps = {each.signer: drift_between(own, each.contribution.drift_probe) for each in contributions}
        return {sender: gap for sender, gap in gaps.items() if gap is not None}

    async def _apply(self, chain: Chain, commit: Commit) -> ModelState:
        ledger, round_number = self._node.ledger, chain.height.round
        with self._standing.doing(f"updating on round {round_number}"):
            summary = await self._run(self._update, chain, commit)
            if summary is None:
                return self._model
            summary.timing, summary.computed = self._standing.stopwatch.lap(), _computed(chain, commit)
            # A resumed node applies again the rounds since its checkpoint.
            is_new = not any(ledger.summaries(after=round_number - 1))
            with self._standing.stopwatch.paused():
                self._standing.speed = await self._run(
                    self._speedometer.end_round,
                    summary.timing,
                    len(chain.members),
                    keeps_up=is_new and self._standing.keeps_up,
                )
            if is_new:
                append_metrics(self._home.metrics_file, summary.metrics())
            ledger.record_summary(round_number, summary.model_dump_json())
            self._standing.count(summary)
            self._node.reporter.round(summary)
            self._notebook.note_strikes(summary)
            self._notebook.note_question(self._trainer, round_number)
            await self._reach(round_number, bytes.fromhex(summary.weights_digest))
            self._on_round(summary)
            if round_number % self._trainer.manifest.snapshot_every == 0:
                await self._save_snapshot()
            elif time.monotonic() - self._saved_at >= CHECKPOINT_EVERY:
                await self._save_checkpoint()
        await self._evaluator.after_round(round_number)
        return self._model

    def _update(self, chain: Chain, commit: Commit) -> RoundSummary | None:
        with self._speedometer.updating(len(chain.settlement(commit.block).step) if chain.computes else 0):
            return apply_commit(self._trainer, self._checker_of(chain), commit, self.files)

    def _check_download(self, job: jobs.CheckDownload) -> Checked:
        path = self.files.folder / job.download
        try:
            resuming.require_sound(self._trainer, path, self._node.genesis.swarm, job.offer.digests)
        except (Halt, InputError) as error:
            path.unlink(missing_ok=True)
            return Checked(str(error))
        return Checked()

    async def _load(self, job: jobs.Load) -> ModelState:
        await self._run(abandon_round, self._trainer)
        if job.download:
            path = self.files.folder / job.download
            await self._run(
                resuming.restore, self._trainer, path, self._node.genesis.swarm, job.offer.digests
            )
            if job.file.startswith(ANCHOR):
                await self._run(move_durably, path, self.files.folder / job.file)
        self._trainer.evidence.clear()
        self._evaluator.amendments = job.offer.chain.amendments
        await self._reach(job.offer.chain.height.round - 1)
        await (
            self._run(self.files.serve, job.file) if job.file.startswith(ANCHOR) else self._save_snapshot()
        )
        self._saved_round = self._model.round
        return self._model

    async def _roll_back(self, round_number: int) -> bool:
        """Make a snapshot the checkpoint. Return False if this node began after it."""
        self._standing.halted_at = round_number
        await self._run(abandon_round, self._trainer)
        if not (path := self.files.folder / snapshot_name(round_number)).exists():
            return False
        await self._run(resuming.restore, self._trainer, path, self._node.genesis.swarm)
        await self._reach(round_number)
        if round_number:
            await self._save_to(self._home.checkpoint_file)
        else:
            self._home.checkpoint_file.unlink(missing_ok=True)
        await self._evaluator.measure(round_number)
        return True

    async def _reach(self, round_number: int, weights_digest: bytes | None = None) -> None:
        """Note that the trainer holds the weights after this round."""
        learner, manifest = self._trainer.learner, self._trainer.manifest
        weights_digest = weights_digest or await self._run(learner.weights_digest)
        self._standing.round, self._standing.weights_digest = round_number, weights_digest.hex()
        # Only where it vouches for a snapshot, since hashing the optimiser takes some 4% of a round.
        optimiser = (
            b"" if round_number % manifest.snapshot_every else await self._run(learner.optimiser_digest)
        )
        self._model = ModelState(round_number, weights_digest, optimiser, self._trainer.watch.calls_halt)

    async def _save_checkpoint(self) -> None:
        if self._model.round > self._saved_round:
            await self._save_to(self._home.checkpoint_file)

    async def _save_snapshot(self) -> None:
        name = snapshot_name(self._model.round)
        await self._save_to(self.files.folder / name)
        await self._run(self.files.serve, name)

    async def _save_to(self, path: Path) -> None:
        await self._run(self._save, path)
        self._saved_round, self._saved_at = self._model.round, time.monotonic()

    def _save(self, path: Path) -> None:
        with at_round_start(self._trainer):
            resuming.save(self._trainer, path, self._node.genesis.swarm, self._model.round)


def _computed(chain: Chain, commit: Commit) -> dict[PeerId, int]:
    """Return how many completions' gradients each member computed, in the step that a commit ends."""
    slots: Counter[PeerId] = Counter()
    for piece in chain.settlement(commit.block).step if chain.computes else ():
        slots.update(dict.fromkeys(piece.signers, len(piece.slots(chain.genesis.manifest))))
    return dict(slots)


def _reaching_last_good(retention: Retention, manifest: Manifest) -> Retention:
    """Keep the ledger from the older of two snapshots, which a fork after a halt needs."""
    if manifest.alarm.action != "halt" or not retention.rounds:
        return retention
    return retention.model_copy(update={"rounds": max(retention.rounds, 2 * manifest.snapshot_every)})
