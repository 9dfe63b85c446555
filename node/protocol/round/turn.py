"""A member's steps in a pass, up to the vote. Each returns whether it is done."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.refill import MAX_RESTARTS
from dgrpo.node.protocol.chain.speeds import typical_speed
from dgrpo.node.protocol.chain.states import state_digest
from dgrpo.node.protocol.consensus.quorum import witnesses_needed
from dgrpo.node.protocol.context import Context, Jobs
from dgrpo.node.protocol.event_log import refusal_notice
from dgrpo.node.protocol.jobs import Check, ComputePieces, Job, MeasureDrift, Result, Sample
from dgrpo.node.protocol.messages.bodies import Report, encode_contribution, encode_report
from dgrpo.node.protocol.messages.results import PieceResult, encode_results
from dgrpo.node.protocol.messages.signed import Kind, Signed
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.round.anchoring import Anchoring
from dgrpo.node.protocol.round.pace import GRADIENT_TIMES, HEARTBEAT_SECONDS, WorkTimer
from dgrpo.node.swarm.deal import most_draws
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.records import Verdict

# After a quorum, a member waits `grace` seconds plus this many times what the most work would take it.
WORK_TIMES = 3
# A report's drift travels as a float32.
MAX_DRIFT = 1e30


class Turn:
    def __init__(self, parts: Parts, jobs: Jobs, anchoring: Anchoring) -> None:
        self._parts = parts
        self._context = parts.context
        self._pool = parts.inbox.pool
        self._chain = self._pool.chain
        self._manifest = self._chain.manifest
        self._jobs = jobs
        self._anchoring = anchoring
        self._verdicts: dict[PeerId, Verdict] = {}
        # None unless this member has begun work of its own in the pass.
        self._timer: WorkTimer | None = None
        self._waits_began: dict[str, float] = {}

    def gather_founders(self) -> bool:
        """Wait until `min_members` nodes are members or have asked to be."""
        present = len(self._chain.members) + len(self._parts.inbox.admissible_joins())
        lacking = self._manifest.min_members - present
        self._context.waiting("founders", f"waiting for {lacking} more to join (min_members)")
        return lacking <= 0

    def contribute(self) -> bool:
        """Sample this member's share and send it, unless that was done before a restart."""
        chain, pace, me = self._chain, self._parts.pace, self._context.me
        if self._parts.outbox.has_sent(Kind.CONTRIBUTION):
            return True
        self._context.doing(f"sampling round {chain.height.round}")
        slots = chain.progress.owners.count(me)
        if (sampled := self._timed(Sample(chain), slots)) is None:
            return False
        if self._timer and self._timer.is_unbroken:
            pace.sampled(slots, sampled.seconds, is_shared=bool(chain.sharing))
        elif not (slots or chain.refill):
            pace.idled(chain.speeds.get(me, typical_speed(chain.speeds)))
        speed = pace.speed if self._manifest.deals_by_speed else 0
        body = encode_contribution(sampled.completions, sampled.drift_probe, sampled.anchor, speed)
        self._parts.outbox.broadcast(Kind.CONTRIBUTION, body)
        return True

    def compute(self) -> bool:
        """Compute this member's pieces and send their results, unless that was done before a restart."""
        chain = self._chain
        if self._parts.outbox.has_sent(Kind.RESULTS):
            return True
        results: Sequence[PieceResult] = ()
        if slots := self._slots_to_compute(self._context.me):
            self._context.doing(f"computing its pieces of round {chain.height.round}")
            if (computed := self._timed(ComputePieces(chain), slots)) is None:
                return False
            results = computed.results
            # A false slot cuts the work short.
            if self._timer and self._timer.is_unbroken and not any(each.false_slots for each in results):
                self._parts.pace.computed(slots, computed.seconds)
        self._parts.outbox.broadcast(Kind.RESULTS, encode_results(results))
        return True

    def gather_work(self) -> bool:
        """Check contributions or note results as they arrive, until the late ones have had their time."""
        if self._parts.outbox.has_sent(Kind.REPORT):
            return True
        chain, context, arrived = self._chain, self._context, self._pool.firsts(self._chain.work_kind)
        what, excused = "results" if chain.computes else "contributions", set(chain.members) - chain.awaited
        show_wait(context, chain, what, {*excused, *arrived})
        for sender, message in arrived.items():
            if sender not in self._verdicts:
                verdict = (
                    Verdict(message.digest)
                    if chain.computes
                    else self._jobs.result(Check(chain, message), sender)
                )
                if verdict is None:
                    return False
                self._verdicts[sender] = verdict
                if verdict.refusal:
                    context.log("warning", refusal_notice(sender, verdict))
        if not (late := sorted(chain.awaited - self._verdicts.keys())):
            return True
        if len(self._verdicts.keys() & chain.voters) < chain.quorum or not self._gives_up_on(late, what):
            return False
        context.log("warning", f"round {chain.height.round} goes on without {self._parts.peers.names(late)}")
        return True

    def report(self) -> bool:
        """Sign and send this member's verdicts, with its digests, drift and alarm."""
        if self._parts.outbox.has_sent(Kind.REPORT):
            return True
        chain, model, arrived = self._chain, self._parts.model, self._pool.firsts(Kind.CONTRIBUTION)
        checked = {} if chain.computes else {sender: arrived[sender] for sender in self._verdicts}
        if (drift := self._drift(checked)) is None:
            return False
        offered = checked.get(chain.anchor_source or "")
        if (accepted := self._anchoring.accepts(offered) if offered else False) is None:
            return False
        speeds = (checked[each].contribution.speed if each in checked else 0 for each in chain.members)
        report = Report(
            self._context.setup.reported(self._context.me, chain.reportable(self._verdicts)),
            model.weights_digest,
            model.optimiser_digest,
            state_digest(chain),
            drift,
            offered.digest if offered and accepted else b"",
            tuple(speeds) if self._manifest.deals_by_speed and checked else (),
            model.calls_halt,
        )
        self._parts.outbox.broadcast(Kind.REPORT, encode_report(report))
        return True

    def gather_reports(self) -> bool:
        """Wait for a quorum of reports, and a while for any more that the block should hold."""
        chain, reports = self._chain, self._pool.firsts(Kind.REPORT)
        show_wait(self._context, chain, "reports", reports)
        if len(reports.keys() & chain.voters) < chain.quorum:
            return False
        late = self._wanted_reporters(reports)
        return not late or self._gives_up_on(late, "reports")

    def await_commit(self) -> bool:
        """Wait, as a newcomer does, for the voters to agree. Only a commit ends this step."""
        show_wait(self._context, self._chain, "agreement", self._chain.roster.newcomers)
        return False

    def note_unfinished(self) -> None:
        """Note the time of any work that a commit cuts short, or a slow member would never be timed."""
        if (timer := self._timer) and not timer.is_over and timer.note_running(self._context.now):
            slots, chain = timer.slots, self._chain
            seconds, pace = self._context.now - timer.began, self._parts.pace
            if not (pace.seconds_per_slot or chain.computes) and seconds >= self._manifest.grace:
                pace.sampled(slots, seconds, is_shared=bool(chain.sharing))
            pace.overran(slots, seconds, is_gradient=chain.computes, is_shared=bool(chain.sharing))

    def _timed(self, job: Job[Result], slots: int) -> Result | None:
        result, now = self._jobs.result(job), self._context.now
        if slots:
            self._timer = self._timer or WorkTimer(slots, now)
            self._timer.note_running(now)
            self._timer.is_over = result is not None
            self._context.wake_by(now + HEARTBEAT_SECONDS)
        return result

    def _slots_to_compute(self, member: PeerId) -> int:
        assert self._chain.sharing
        return sum(len(piece.slots(self._manifest)) for piece in self._chain.sharing.pieces_of(member))

    def _wanted_reporters(self, reports: Mapping[PeerId, Signed]) -> list[PeerId]:
        """Return who has yet to report: newcomers, who then vote, and witnesses to a cheat."""
        unheard = [each for each in self._verdicts if each not in reports]
        cheats = {sender for sender, verdict in self._verdicts.items() if verdict.refusal}

        def lacks_witnesses(cheat: PeerId) -> bool:
            verdicts = [each.report.verdicts.get(cheat) for peer, each in reports.items() if peer != cheat]
            return verdicts.count(self._verdicts[cheat]) < witnesses_needed(
                len({*self._chain.voters, *reports})
            )

        if not self._manifest.heterogeneous and any(map(lacks_witnesses, cheats)):
            return [each for each in unheard if each not in cheats or each in self._chain.roster.newcomers]
        return [each for each in unheard if each in self._chain.roster.newcomers]

    def _gives_up_on(self, late: Collection[PeerId], what: str) -> bool:
        """Return whether these members have had their time, counted from the first call for this wait."""
        now, patience, restarts = self._context.now, self._parts.patience, self._chain.progress.restarts
        began = self._waits_began.setdefault(what, now)
        # Once every member has failed the round, each gets all of `grace`, and each new start doubles it.
        grace = self._manifest.grace if restarts else patience.grace_for(late, began)
        seconds = (grace + WORK_TIMES * self._work_seconds) * 2 ** min(restarts, MAX_RESTARTS)
        if is_over := self._context.has_reached(began + seconds):
            patience.charge(late, now - began, now)
        return is_over

    def _drift(self, checked: Mapping[PeerId, Signed]) -> float | None:
        """Return the largest drift from any sender, or None while it is being measured."""
        if not self._chain.measures_drift:
            return 0.0
        if (gaps := self._jobs.result(MeasureDrift(self._chain, list(checked.values())))) is None:
            return None
        self._parts.drift = dict(gaps)
        return min(max(gaps.values(), default=0.0), MAX_DRIFT)

    @cached_property
    def _work_seconds(self) -> float:
        """What the pass's largest share, or its largest load of pieces, would take this member."""
        chain = self._chain
        if chain.computes:
            return self._seconds_per_slot() * max(map(self._slots_to_compute, chain.awaited))
        shares = chain.deal(self._context.setup.row_count).values()
        return self._seconds_per_slot() * max(most_draws(self._manifest, share) for share in shares)

    def _seconds_per_slot(self) -> float:
        """Return what a slot of this pass takes this member, or the others if its timing is no guide."""
        chain, pace, me = self._chain, self._parts.pace, self._context.me
        # Not its own speed, which is a penalty if it has been away.
        typical = typical_speed({member: speed for member, speed in chain.speeds.items() if member != me})
        theirs = typical and 3600 / typical
        own = pace.seconds_per_slot
        if chain.computes:
            # This member's own pieces may have had no signal, and the others' may have.
            own = max(pace.gradient_seconds_per_slot, GRADIENT_TIMES * own)
        if theirs and not self._timer:
            # One that is too slow for work may still be needed for a quorum, and would hold the others up.
            return min(own or theirs, theirs)
        return own if pace.seconds_per_slot else max(own, theirs)


def show_wait(context: Context, chain: Chain, what: str, heard: Collection[PeerId]) -> None:
    """Show the operator what the round is waiting for, and from which members."""
    absent = [peer for peer in chain.members if peer not in heard and peer != context.me]
    text = f"round {chain.height.round} is waiting for {what}" + (" from {peers}" if absent else "")
    context.waiting((chain.height, what), text, absent)
