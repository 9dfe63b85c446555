"""A simulated machine, which drives a member as `daemon.driver` does."""

import math
from collections import deque
from dataclasses import replace
from functools import partial

from dgrpo.node.errors import Halt
from dgrpo.node.protocol import effects, events, jobs
from dgrpo.node.protocol.context import Setup
from dgrpo.node.protocol.jobs import CallFailed
from dgrpo.node.protocol.member import Member
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.wire import Reason, Refused, digest_of
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.store.local import Retention
from dgrpo.node.store.retention import prune
from dgrpo.node.swarm.identity import short
from dgrpo.proto.v1 import swarm_pb2 as pb
from support.simulator.disk import Disk
from support.simulator.liars import DRIP, Honest
from support.simulator.model import FILE_BYTES, ROWS, Weights
from support.simulator.replica import Replica


class Host:
    def __init__(
        self,
        world,
        key,
        *,
        conduct=None,
        slowness=1.0,
        rounding=0,
        keep_rounds=5000,
        last_round=math.inf,
        invite=None,
    ):
        self.world = world
        self.key = key
        self.peer_id = key.peer_id
        self.conduct = conduct or Honest()
        self.conduct.host = self
        self.slowness = slowness
        # On top of that, for pieces.
        self.gradient_slowness = 1.0
        # How long its link takes to carry a sum.
        self.seconds_per_sum = 0.0
        # What each of its updates adds to its weights' noise.
        self.rounding = rounding
        self.retention = Retention(rounds=keep_rounds)
        self.last_round = last_round
        self.invite = invite or world.fresh_invite()
        self.trusted_digest = b""
        self.disk = Disk(world.genesis)
        self.member = self.replica = None
        self.log = []
        self.skipped_to = self.last_checked = 0
        # The last round that it had checked when it last loaded a snapshot.
        self.round_before_load = None
        # How its last run ended, if not by a crash.
        self.exit = None
        # How long it has been frozen during the job that is running.
        self.seconds_frozen = 0.0
        self._thaws_at = 0.0
        self._runs = 0
        self._crashes_at = None

    def __repr__(self):
        return short(self.peer_id)

    @property
    def is_up(self):
        return self.member is not None

    @property
    def chain(self):
        return self.member.inbox.chain if self.member else self.disk.ledger.chain(self.world.genesis)

    @property
    def round(self):
        return self.replica.round

    @property
    def is_member(self):
        return self.peer_id in self.chain.members

    @property
    def diagnosis(self):
        return self.member.watchdog.diagnose(self.world.now)

    @property
    def sync_point(self):
        """The digest and round of its latest sync point, as its status shows them."""
        points = self.member.parts.sync_points
        claim = points.claim(point) if (point := points.latest()) else None
        return (claim.digest, point.round) if claim else (b"", 0)

    def make_invite(self):
        """Return an invite as the `invite` command makes it."""
        trust = Trust(self.round, self.chain.voters, *self.sync_point)
        self.disk.invited = trust.digest_round or self.disk.invited
        return replace(self.world.invite, trust=trust)

    def logged(self, text):
        return [line for line in self.log if text in line]

    def start(self):
        assert not self.is_up
        self._runs += 1
        self._running, self._queue, self._is_working, self._wakes_at = set(), deque(), False, math.inf
        self.exit, self.replica = None, Replica(self)
        setup = Setup(
            self.key,
            self.invite.credential(self.peer_id),
            instance=self.world.random.randbytes(16),
            secret=self.world.random.randbytes(16),
            row_count=ROWS,
            weights_bytes=FILE_BYTES,
            sum_bytes=lambda _: 32,
            last_round=self.last_round,
            keeps_all=not self.retention.rounds,
            invited=self.invite.trust,
            trusted_digest=self.trusted_digest,
            reported=self.conduct.reported,
        )
        self.member = Member(
            setup, self.world.genesis, self.disk.ledger, self.disk, self.replica.state, self.world.now
        )
        self.learn_addresses()

    def learn_addresses(self):
        self.step(events.AddressBook(frozenset(each.peer_id for each in self.world.hosts)))

    def stop(self, for_good=False):
        """Ask it to leave, as `pause` and `leave` do."""
        self.step(events.Stop(for_good))

    def amend(self, **fields):
        """Ask for an amendment as the founder's commands do, until a block holds it or this run ends."""
        amendment = Amendment(number=self.chain.amendments.next_number, **fields)

        def ask():
            if amendment.number >= self.chain.amendments.next_number:
                self.step(events.Amend(amendment))
                self.world.after(0.5, self._in_this_run(ask))

        if self.is_up:
            ask()
        return amendment

    def crash(self):
        self.member, self._crashes_at = None, None

    def freeze(self, seconds):
        """Do and answer nothing for that long, as a stopped process does."""
        self._thaws_at = self.world.now + seconds
        self.seconds_frozen += seconds

    def crash_at(self, condition):
        """Crash just before the first effect that meets the condition."""
        self._crashes_at = condition

    def step(self, event):
        """Give the member an event, and return its answer if it has one."""
        answer = None
        if not self.is_up:
            return None
        for effect in self.member.step(event, self.world.now):
            if self._crashes_at and self._crashes_at(effect):
                self.world.observer.counts["crashes at an effect"] += 1
                self.crash()
                return None
            self.world.observer.see(self, effect)
            answer = effect.reply if isinstance(effect, effects.Answer) else answer
            self._carry_out(effect)
            if not self.is_up:
                return answer
        if self.member.wake_at < self._wakes_at:
            self._wakes_at = self.member.wake_at
            self.world.at(self._wakes_at, self._in_this_run(self._wake, self._wakes_at))
        return answer

    def _wake(self, time):
        if time == self._wakes_at:
            self._wakes_at = math.inf
            self.step(events.Tick())

    def _in_this_run(self, function, *given):
        run = self._runs

        def call(*more):
            if self.world.now < self._thaws_at:
                self.world.at(self._thaws_at, partial(call, *more))
            elif self.is_up and run == self._runs:
                function(*given, *more)

        return call

    def _carry_out(self, effect):
        ledger = self.disk.ledger
        match effect:
            case effects.Store(messages):
                ledger.keep_pending(messages)
            case effects.Append(chain, commit, _, file):
                ledger.append(chain, commit, file)
            case effects.SkipTo(offer, file):
                ledger.start_from(offer, file)
                self.skipped_to = offer.chain.height.round
            case effects.StoreTrust(trust):
                ledger.keep_trust(trust)
            case effects.BarRestart(reason):
                self.disk.barred = reason
            case effects.Prune():
                first = ledger.first_round()
                prune(ledger, self.disk, self.retention, effect, self.disk.invited)
                self.world.observer.pruned(self, first)
            case effects.Send(message, peers):
                for peer in peers:
                    if sent := self.conduct.sent(message, peer):
                        self.world.network.call(
                            self, peer, pb.PushRequest(messages=[each.to_wire() for each in sent])
                        )
            case effects.Start(number, job):
                self._running.add(number)
                self._start(job, self._in_this_run(self._finish, number), number)
            case effects.Cancel(number):
                self._running.remove(number)
            case effects.Log(_, message):
                self.log.append(message)
            case effects.Exit():
                self.member, self.exit = None, effect

    def _finish(self, number, result):
        if number in self._running:
            self._running.remove(number)
            self.step(events.Done(number, result))

    def _start(self, job, finish, number):
        match job:
            case jobs.Pull(peer, request) | jobs.AskForOffer(peer, request):
                self.world.network.call(self, peer, request, finish)
            case jobs.Download():
                self.world.observer.counts["downloads"] += 1
                self.world.after(0, self._in_this_run(self._download, job, list(job.peers), number, finish))
            case jobs.FetchSum():
                fetch = self._in_this_run(self._fetch_sum, job, list(job.peers), number, finish)
                self.world.after(self.seconds_per_sum, fetch)
            case jobs.Compute(function):
                self.world.after(0.01, lambda: finish(function()))
            case _:
                self._queue.append((number, job, finish))
                self._work()

    def _work(self):
        while self._queue and not self._is_working:
            number, job, finish = self._queue.popleft()
            if number in self._running:
                self._is_working, self.seconds_frozen = True, 0.0
                self.world.after(
                    self.replica.seconds_for(job), self._in_this_run(self._work_is_done, job, finish)
                )

    def _work_is_done(self, job, finish):
        try:
            result, self._is_working = self.replica.do(job), False
        except Halt as error:
            # A job's error ends a real node too.
            self.world.observer.see(self, ending := effects.Exit(error))
            self._carry_out(ending)
            return
        self._work()
        finish(result)

    def _download(self, job, peers, number, finish):
        def take(peer, reply):
            data = b"" if isinstance(reply, CallFailed) else reply.data
            if data == DRIP:
                return
            if digest_of(data) == job.blob.chunks[0] and number in self._running:
                self.disk.files[job.file] = Weights.read(data)
            elif data:
                self.step(events.Refusal(peer, Reason.ALTERED))
            self._in_this_run(self._download, job, peers, number, finish)()

        is_here = job.file in self.disk.files and self.disk.files[job.file].blob == job.blob
        if is_here or not peers or number not in self._running:
            finish(is_here)
            return
        peer = peers.pop(self.world.random.randrange(len(peers)))
        request = pb.FetchRequest(chunk=job.blob.chunks[0], credential=self.member.context.credential)
        self.world.network.call(self, peer, request, partial(self._in_this_run(take), peer))

    def _fetch_sum(self, job, peers, number, finish):
        """Ask all the peers at once, as a real transfer does."""
        waiting = set(peers)

        def take(peer, reply):
            data = b"" if isinstance(reply, CallFailed) else reply.data
            if data == DRIP or number not in self._running:
                return
            waiting.remove(peer)
            if is_true := digest_of(data) == job.blob.chunks[0]:
                self.disk.sums.add(data)
                self.world.observer.counts["sums fetched"] += 1
            elif data:
                self.step(events.Refusal(peer, Reason.ALTERED))
            if is_true or not waiting:
                finish(is_true)

        if not peers:
            finish(False)
            return
        request = pb.FetchRequest(chunk=job.blob.chunks[0], credential=self.member.context.credential)
        for peer in peers:
            self.world.network.call(self, peer, request, partial(self._in_this_run(take), peer))

    def answer(self, caller, request):
        """Return the reply to a call as the caller's client sees it, or None if it gives none."""
        reply = self.step(events.Called(caller, request)) if self.world.now >= self._thaws_at else None
        if isinstance(reply, Refused):
            self.step(events.Refusal(caller, reply.reason))
            return CallFailed(str(reply), denied=True)
        return reply if reply is None else self.conduct.answered(caller, request, reply)
