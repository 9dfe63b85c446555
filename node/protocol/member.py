"""A member's whole protocol: events and the time go in, and effects come out."""

import math

from dgrpo.node.errors import Finished, Halt, InputError
from dgrpo.node.protocol.chain.pieces import replicas_among
from dgrpo.node.protocol.chain.refill import MAX_RESTARTS
from dgrpo.node.protocol.context import SERVING, Context, Jobs, Setup, Steps
from dgrpo.node.protocol.effects import Answer, BarRestart, Effect, Exit, Prune
from dgrpo.node.protocol.event_log import eviction_notice, halt_notice, removal_notice
from dgrpo.node.protocol.events import AddressBook, Amend, Called, Done, Event, Refusal, Stop
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.jobs import Apply, Close, ModelState, Open, RollBack, TimeSampling
from dgrpo.node.protocol.membership.duplicate_key import DuplicateKeyWatch
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.messages.signed import verified
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.round.passes import Pass
from dgrpo.node.protocol.round.sums import Sums
from dgrpo.node.protocol.storage import BlobReader, LedgerReader
from dgrpo.node.protocol.sync.catch_up import CatchUp, Stage
from dgrpo.node.protocol.sync.service import Responder
from dgrpo.node.protocol.sync.sync_points import rounds_needed_by_absentees
from dgrpo.node.protocol.watchdog import Watchdog
from dgrpo.node.swarm.deal import slots_dealt_together
from dgrpo.node.swarm.identity import PeerId, short


class Member:
    """One run of a node. After a crash, a new one goes on from what the ledger holds."""

    def __init__(
        self,
        setup: Setup,
        genesis: Genesis,
        ledger: LedgerReader,
        files: BlobReader,
        model: ModelState,
        now: float,
    ) -> None:
        """`model` may be behind the ledger, and is then trained on the commits since."""
        self.context = context = Context(setup, now)
        pending = [verified(wire, genesis.swarm) for wire in ledger.pending()]
        self.inbox = Inbox(context, ledger.chain(genesis), pending)
        self.parts = Parts(context, self.inbox, ledger, files, model)
        self.watchdog = Watchdog(self.parts)
        self._service = Responder(self.parts, ledger)
        self._key_watch = DuplicateKeyWatch(context, self.inbox, self.parts.peers)
        self._jobs = Jobs(context)
        self._unapplied = ledger.history(genesis, since=model.round + 1)
        self._reapplying: Apply | None = None
        self._sums = Sums(self.parts, self.inbox.chain)
        self._pass: Pass | None = None
        self._catch_up: CatchUp | None = None
        # Counted here and not read from the chain, so that a restarted node tries again.
        self._restarts = 0
        self._is_training = self._has_ended = False
        self._began_stopped = self.inbox.chain.is_stopped
        # The peers that have been seen to hold the last round, once this node serves it.
        self._served: set[PeerId] | None = None
        self._life = Steps(
            self._key_watch.is_clear,
            self._open,
            self._time_sampling,
            self._reapply_ledger,
            self._train,
            self._close,
            self._serve_stopped_swarm,
            self.parts.attendance.linger,
            self._exit,
        )

    @property
    def wake_at(self) -> float:
        """The time at which a `Tick` is due, if no other event comes first."""
        return self.context.wake_at

    def step(self, event: Event, now: float) -> list[Effect]:
        """Take an event, do all that has become possible, and return the effects."""
        self.context.begin_step(now)
        self._take(event)
        if not self._has_ended:
            try:
                self.parts.peers.receive()
                self._key_watch.require_sole_use()
                self._life.advance()
                self.parts.peers.poll()
            except (Halt, InputError) as error:
                self._end(error)
        return self.context.end_step()

    def _take(self, event: Event) -> None:
        match event:
            case Called(caller, request):
                self.context.emit(Answer(self._service.answer(caller, request)))
            case Done(number, result):
                self.context.finish(number, result)
            case Refusal(peer, reason):
                self.inbox.count(peer, reason)
            case AddressBook(peers):
                self.parts.peers.address_book = peers
            case Amend(amendment):
                self.parts.outbox.ask_to_amend(amendment)
            case Stop(for_good) if self._is_training:
                self.parts.attendance.stop(for_good=for_good)
            case Stop():
                # It has taken part in nothing yet, so nobody needs notice.
                self._end(None)

    def knows(self, peer: PeerId) -> bool:
        """Return whether a peer is or was a member, or has shown that it may join."""
        return self._service.knows(peer)

    def _open(self) -> bool:
        return self._jobs.result(Open()) is not None

    def _time_sampling(self) -> bool:
        """Time a share before joining a swarm that is under way, so that a slow joiner holds up no round."""
        chain, trust = self.inbox.chain, self.parts.discovery.trust
        manifest, members = chain.manifest, max(len(chain.members), len(trust.roster)) + 1
        is_joiner = self.context.me not in chain.members and trust.round > 0 and chain.halted_at is None
        if not (is_joiner and manifest.deals_by_speed and replicas_among(manifest, members) < members):
            return True
        slots = max(slots_dealt_together(manifest), manifest.slots // members)
        if (seconds := self._jobs.result(TimeSampling(slots, chain))) is not None:
            self.parts.pace.sampled(slots, seconds, is_shared=True)
        return seconds is not None

    def _reapply_ledger(self) -> bool:
        """Train on the commits that were stored after the weights were last saved."""
        while self.inbox.chain.halted_at is None:
            if self._reapplying is None:
                if (stored := next(self._unapplied, None)) is None:
                    break
                self._reapplying = Apply(*stored[:2])
                self._sums = Sums(self.parts, self._reapplying.chain)
            checked = self._sums.gather(self._reapplying.commit.block, is_trusted=True)
            if checked and checked.error:
                self.context.emit(BarRestart(checked.error))
                raise Halt(checked.error)
            model = self._jobs.result(self._reapplying, self._reapplying.chain.height) if checked else None
            if model is None:
                return False
            self.parts.model, self._reapplying = model, None
        self._is_training = True
        self.parts.attendance.round_begins()
        self.watchdog.note_progress()
        return True

    def _train(self) -> bool:
        """Play one pass after another, skipping ahead where that pays, until the node has to end."""
        while True:
            # Once a commit is in the ledger, the weights must follow before anything else is done.
            if not (self._pass and self._pass.is_appended):
                is_loading = self._catch_up and self._catch_up.stage is Stage.LOADING
                if not is_loading and not self._goes_on():
                    self._cancel_jobs()
                    return True
                stage = self._skip_ahead()
                if stage is Stage.LOADING:
                    return False
                if stage is Stage.SKIPPED:
                    continue
            self._pass = played = self._pass or Pass(self.parts)
            if not played.advance():
                self.watchdog.require_a_way_on()
                if self._catch_up and not self.parts.discovery.can_replay:
                    self._catch_up.show_wait()
                return False
            self._pass = None
            if self._after_pass(played):
                self._cancel_jobs()
                return True

    def _skip_ahead(self) -> Stage | None:
        """Fetch and load a snapshot, if one is trusted and worth taking. Return how far that has come."""
        if not self._catch_up and (best := self.parts.discovery.best()):
            # It would not be given the snapshot, or the rounds that lead to its removal.
            if self.context.me in (roster := best[1].chain.roster).removed:
                raise Finished(removal_notice(roster, self.context.me))
            self._catch_up = CatchUp(self.parts, *best)
        stage = self._catch_up.advance() if self._catch_up else None
        if stage is Stage.LOADING and self._pass:
            self._pass.cancel_jobs()
            self._pass = None
        if stage in (Stage.SKIPPED, Stage.GIVEN_UP):
            self._catch_up = None
        if stage is Stage.SKIPPED:
            self._prune()
            self.watchdog.note_progress()
        return stage

    def _prune(self) -> None:
        download = self._catch_up.download if self._catch_up else None
        self.context.emit(
            Prune(self.parts.model.round, rounds_needed_by_absentees(self.inbox.chain), download)
        )

    def _cancel_jobs(self) -> None:
        if self._pass:
            self._pass.cancel_jobs()
        if self._catch_up:
            self._catch_up.cancel()

    def _goes_on(self) -> bool:
        """Return whether there is another pass to play. Raise if the node cannot play it."""
        chain, context = self.inbox.chain, self.context
        is_over = chain.height.round > context.setup.last_round or chain.halted_at is not None
        if chain.is_stopped or context.me in chain.roster.removed:
            return False
        if is_over or self.parts.attendance.may_go():
            self.parts.attendance.warn_if_still_counted_on()
            return False
        if context.me in chain.roster.evicted:
            raise Finished(eviction_notice(chain.roster, context.me))
        if self._restarts >= MAX_RESTARTS:
            raise Halt(self.parts.event_log.giving_up(self._restarts, chain.height.round))
        return True

    def _after_pass(self, played: Pass) -> bool:
        """Return whether the pass's block has let this node go."""
        attendance, following = self.parts.attendance, self.inbox.chain
        assert played.commit
        if attendance.is_released_by(played.commit.block):
            return True
        if not following.refill:
            self._prune()
            self._restarts = 0
        elif self.context.me in played.commit.block.reported:
            self._restarts += following.refill.restarts > played.chain.progress.restarts
        attendance.after_pass()
        self.watchdog.note_progress()
        return False

    def _close(self) -> bool:
        last_good = self.inbox.chain.halted_at
        return self._jobs.result(Close() if last_good is None else RollBack(last_good)) is not None

    def _serve_stopped_swarm(self) -> bool:
        """Stay until asked to go, if started after the stop. A member that was away has no other source."""
        context, roster = self.context, self.inbox.chain.roster
        has_own_end = context.me in roster.removed or context.setup.last_round < math.inf
        if not self._began_stopped or has_own_end or self.parts.attendance.is_stopping:
            return True
        context.doing(SERVING)
        if self._served is None:
            context.log("info", f"{SERVING}, until Ctrl-C")
            self._served = set()
        for peer in sorted(self.parts.peers.seen_at(self.inbox.chain.height) - self._served):
            context.log("info", f"{short(peer)} has the last round")
            self._served.add(peer)
        return False

    def _exit(self) -> bool:
        chain = self.inbox.chain
        if self.context.me in chain.roster.removed:
            raise Finished(removal_notice(chain.roster, self.context.me))
        if chain.halted_at is not None:
            raise Finished(halt_notice(chain, rolled_back=bool(self._jobs.result(RollBack(chain.halted_at)))))
        self._end(None)
        return True

    def _end(self, error: Exception | None) -> None:
        self._has_ended = True
        self.context.emit(Exit(error))
