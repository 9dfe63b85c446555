"""The stand-in model's side of a member's jobs, as `daemon.replica` is the real model's."""

from itertools import repeat

from dgrpo.node.protocol import jobs
from dgrpo.node.protocol.jobs import Checked, Computed, ModelState, Sampled
from dgrpo.node.protocol.messages.blobs import ANCHOR, anchor_name, snapshot_name
from dgrpo.node.protocol.sync.offers import adopted_anchor
from dgrpo.node.store.retention import served_names
from dgrpo.node.store.sum_cache import SumCache
from dgrpo.node.swarm.records import Verdict
from support.simulator.model import ROWS
from support.simulator.shared_round import SharedRound

# In simulated seconds, on a machine of ordinary speed.
SECONDS_PER_SLOT = 0.1
SECONDS_PER_UNIT = 0.1
SECONDS = {jobs.Load: 0.5, jobs.Open: 0.2}


class Replica:
    def __init__(self, host):
        self._host = host
        self._disk = disk = host.disk
        self._manifest = host.world.manifest
        self._batch, self._anchor = [], None
        self._shared = self._spot_check = None
        disk.sums = SumCache()
        self.round, self.weights = disk.latest_weights(host.world.genesis)
        if self._manifest.alarm.action == "halt" and not self.round:
            disk.files[snapshot_name(0)] = self.weights
        disk.blobs = {}
        adopted = {each.file for each in disk.ledger.sync_points()}
        offered = [name for name in disk.files if name.startswith(ANCHOR) and name not in adopted]
        for name in (*offered, *served_names(disk.ledger, disk, host.retention, disk.invited)):
            disk.serve(name)

    @property
    def state(self):
        optimiser = b"" if self.round % self._manifest.snapshot_every else self.weights.optimiser_digest
        return ModelState(
            self.round, self.weights.digest, optimiser, self.round >= self._host.world.alarm_round
        )

    def seconds_for(self, job):
        if isinstance(job, jobs.Sample):
            return (
                SECONDS_PER_SLOT * job.chain.progress.owners.count(self._host.peer_id) * self._host.slowness
            )
        is_gradient = isinstance(job, jobs.ComputePieces | jobs.Recompute)
        return (
            self._usual_seconds(job)
            * self._host.slowness
            * (self._host.gradient_slowness if is_gradient else 1)
        )

    def _usual_seconds(self, job):
        match job:
            case jobs.ComputePieces(chain):
                return SECONDS_PER_UNIT * sum(
                    len(each.units) for each in chain.sharing.pieces_of(self._host.peer_id)
                )
            case jobs.TimeSampling(slots, _):
                return SECONDS_PER_SLOT * slots
            case jobs.Recompute(piece):
                return SECONDS_PER_UNIT * len(piece.units)
            case jobs.Check(chain) | jobs.Apply(chain) if chain.sharing:
                return 0.002
            case jobs.Check():
                return SECONDS_PER_UNIT / 10 * self._manifest.grpo.units
            case jobs.Apply():
                return SECONDS_PER_UNIT * self._manifest.grpo.units
        return SECONDS.get(type(job), 0.01)

    def do(self, job):
        if hasattr(job, "chain"):
            self._manifest = job.chain.manifest
        match job:
            case jobs.Sample():
                return self._sample(job)
            case jobs.TimeSampling():
                return self.seconds_for(job)
            case jobs.Check(chain, message):
                return self._verdict(chain.deal(ROWS), message, self._defers(chain))
            case jobs.ComputePieces(chain):
                results = [self._round().signed(each) for each in chain.sharing.pieces_of(self._host.peer_id)]
                return Computed(results, self._clocked(job))
            case jobs.Recompute(piece):
                self._host.world.observer.counts["pieces computed in place of a fetch"] += 1
                return Checked(self._round().error(piece))
            case jobs.KeepForSpotCheck(piece):
                self._spot_check = self._round().error(piece)
            case jobs.SpotCheck():
                error, self._spot_check = self._spot_check, None
                self._host.world.observer.counts["spot checks"] += error is not None
                return Checked((error and f"a spot check has failed: {error}") or "")
            case jobs.MeasureDrift(_, messages):
                (own,) = self.weights.drift_probe
                probes = {each.signer: each.contribution.drift_probe for each in messages}
                return {sender: abs(probe[0] - own) for sender, probe in probes.items() if probe}
            case jobs.MeasureAnchor(blob):
                self._disk.serve(anchor_name(blob))
                return self.weights.distance(self._disk.files[anchor_name(blob)])
            case jobs.Validate(chain, block, messages):
                return Checked(self._validation_error(chain, block, messages))
            case jobs.Apply(chain, commit):
                return self._apply(chain, commit)
            case jobs.CheckDownload(offer, download):
                weights = self._disk.files[download]
                if offer.digests in (None, weights.digest + weights.optimiser_digest):
                    return Checked()
                del self._disk.files[download]
                return Checked("it does not match its digests")
            case jobs.SetAside():
                self._disk.set_aside.append(self.round)
            case jobs.Load():
                return self._load(job)
            case jobs.RollBack(round_number):
                if weights := self._disk.files.get(snapshot_name(round_number)):
                    self._disk.checkpoint = self.round, self.weights = round_number, weights
                return bool(weights)
            case jobs.Close():
                self._disk.checkpoint = self.round, self.weights
        return True

    def _sample(self, job):
        chain, me, anchor = job.chain, self._host.peer_id, None
        completions = [self.weights.sample(slot) for slot in chain.deal(ROWS)[me]]
        if chain.anchor_source == me:
            offered = self._host.conduct.anchor(chain, self.weights)
            self._disk.write(anchor_name(anchor := offered.blob), offered)
        probe = self.weights.drift_probe if chain.measures_drift else ()
        return Sampled(self._host.conduct.completions(chain, completions), self._clocked(job), probe, anchor)

    def _clocked(self, job):
        return self.seconds_for(job) + self._host.seconds_frozen

    def _defers(self, chain):
        return bool(chain.sharing) and self._manifest.defenses == ["seed"]

    def _round(self):
        self._shared = self._shared or SharedRound(self._host, self._manifest, self.weights, self._batch)
        return self._shared

    def _verdict(self, deal, message, defers=False):
        verdict = self.weights.check(self._manifest, deal[message.signer], message.contribution)
        if defers:
            return verdict if verdict.refusal == "shape" else Verdict(verdict.digest)
        return self._host.conduct.verdict(verdict, message.contribution)

    def _validation_error(self, chain, block, messages):
        if chain.computes:
            return self._round().objection(chain.settlement(block).settled)
        outcomes, deal = chain.outcomes(block), chain.deal(ROWS)
        for message in () if self._manifest.heterogeneous else messages:
            agreed, own = outcomes[message.signer], self._verdict(deal, message, self._defers(chain))
            is_excused = (
                self._host.conduct.accepts_anything
                and len(own.scores) == len(agreed.scores)
                and not own.refusal
            )
            disputed = len(own.scores) != len(agreed.scores) or any(
                theirs != mine and (self._manifest.checks_seeds or theirs.reward not in (None, mine.reward))
                for theirs, mine in zip(agreed.scores, own.scores, strict=True)
            )
            if not agreed.refusal and (own.refusal or disputed) and not is_excused:
                return f"it accepts a false verdict on {message.signer}"
        return ""

    def _apply(self, chain, commit):
        if chain.halts(commit.block):
            return self.state
        assert chain.height.round == self.round + 1, "a commit is applied out of order"
        outcomes, deal = chain.outcomes(commit.block), chain.deal(ROWS)
        if blob := adopted_anchor(chain, commit):
            self._anchor = self._disk.files[anchor_name(blob)]
        for message in commit.contributions:
            verdict = (
                self._verdict(deal, message) if self._manifest.heterogeneous else outcomes[message.signer]
            )
            if not verdict.refusal:
                rewards = [each.reward for each in verdict.scores] or repeat(None)
                scored = zip(deal[message.signer], message.contribution.completions, rewards, strict=False)
                self._batch += [(slot, each.text, reward, message.signer) for slot, each, reward in scored]
        result = chain.result(commit.block)
        if refused := result.settlement.refused:
            self._batch, self._shared = [each for each in self._batch if each[3] not in refused], None
        if result.settlement.step:
            self._round().take_step(result.settlement.step)
        if result.ends_round:
            if chain.sharing:
                self.weights, self._shared = self._round().weights, None
            else:
                batch, steps = [each[:3] for each in self._batch], self._manifest.grpo.updates
                self.weights = (self._anchor or self.weights).trained(batch, self._host.rounding, steps)
            self.round, self._batch, self._anchor = chain.height.round, [], None
            self._host.last_checked = max(self._host.last_checked, self.round)
            self._host.world.observer.trained(self._host, self.round, self.weights)
            if self.round % self._manifest.snapshot_every == 0:
                self._disk.write(snapshot_name(self.round), self.weights)
        return self.state

    def _load(self, job):
        self._host.round_before_load, self._shared = self.round, None
        if job.download:
            self.weights = self._disk.files.pop(job.download)
        self.round, self._batch, self._anchor = job.offer.chain.height.round - 1, [], None
        self._host.world.observer.trained(self._host, self.round, self.weights)
        self._disk.write(job.file, self.weights)
        return self.state
