"""The gate for all that peers send. It checks and decodes each message, and counts those that it refuses."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.consensus.blocks import Commit, Fault
from dgrpo.node.protocol.consensus.pool import Pool
from dgrpo.node.protocol.context import Context
from dgrpo.node.protocol.membership.applicants import Applicants
from dgrpo.node.protocol.membership.pending_amendment import PendingAmendment
from dgrpo.node.protocol.messages.signed import AGREEMENT_KINDS, Kind, Signed, verified
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.proto.v1 import swarm_pb2 as pb

# Held for each signer until its height opens here: one of each kind in an untroubled round.
MAX_EARLY = 12
MAX_ROUNDS_AHEAD = 1
# Votes and reports from this many rounds back are stragglers, not replays.
LATE_ROUNDS = 2
_ROUTINE = (Reason.LATE, Reason.EARLY, Reason.SURPLUS)


class Inbox:
    def __init__(self, context: Context, chain: Chain, stored: Iterable[Signed] = ()) -> None:
        """`stored` holds the messages of the chain's height that were kept before a restart."""
        self.pool = Pool(chain, context.me, stored)
        self._context = context
        self._applicants = Applicants()
        self.amendment = PendingAmendment()
        # By caller. Strangers share the key None, since they can make any number of keys.
        self.refusals: dict[PeerId | None, Counter[str]] = defaultdict(Counter)
        self._early: dict[PeerId, list[Signed]] = defaultdict(list)
        # Pulled commits, checked only when their height opens, since each depends on the one before.
        self._fetched: deque[tuple[PeerId, pb.Commit]] = deque()
        self._commit: Commit | None = None
        # A proof against each member that has signed two votes or proposals, until a block holds it.
        self.double_votes: dict[PeerId, Fault] = {}
        # The peer whose commit was last refused.
        self.gave_bad_commit: PeerId | None = None
        # Refused ones included.
        self.messages_received = 0

    @property
    def chain(self) -> Chain:
        return self.pool.chain

    def take(self, caller: PeerId, wire: pb.Signed) -> Reason | None:
        """Check and hold a message. Return why it was refused, if it was."""
        self.messages_received += 1
        try:
            self._take(caller, wire)
        except Refused as refusal:
            self.count(caller, refusal.reason)
            return refusal.reason
        return None

    def take_commits(self, peer: PeerId, commits: Iterable[pb.Commit]) -> None:
        """Hold consecutive commits from this height on, unless some are waiting already."""
        if not self._fetched and self._commit is None:
            self._fetched.extend((peer, commit) for commit in commits)

    def admissible_joins(self) -> list[Signed]:
        """Return the requests to join that the next block can all grant."""
        return self._applicants.admissible(self.chain, self._context.now)

    def count(self, caller: PeerId, reason: Reason) -> None:
        """Count a refusal against a peer."""
        known = self.chain.roster.knows(caller)
        counts = self.refusals[caller if known else None]
        counts[reason] += 1
        # Logged at 1, 2, 4, 8..., so that a flood cannot fill the log.
        is_routine = reason in _ROUTINE or caller in self.chain.roster.removed
        if not is_routine and counts[reason].bit_count() == 1:
            message = f"refused a message from {short(caller)}: {reason} ({counts[reason]} so far)"
            self._context.log("warning", message)

    def commit(self) -> Commit | None:
        """Return the open height's commit, once it is agreed here or pulled from a peer."""
        if self._commit is None:
            self._commit = self._fetched_commit() or self.pool.commit()
        return self._commit

    def advance(self, chain: Chain) -> None:
        """Open the chain's height, with the messages that came early for it."""
        self.pool, self._commit = Pool(chain, self._context.me), None
        self.double_votes = {
            peer: each for peer, each in self.double_votes.items() if chain.can_strike_for(each)
        }
        early, self._early = self._early, defaultdict(list)
        for messages in early.values():
            for message in messages:
                with suppress(Refused):
                    self._place(message)

    def skip_to(self, chain: Chain) -> None:
        """Open a later height, and drop the commits that were pulled for the heights before it."""
        self._fetched.clear()
        self.advance(chain)

    def _take(self, caller: PeerId, wire: pb.Signed) -> None:
        if wire.kind != pb.KIND_JOIN and not self._expects(caller):
            raise Refused(Reason.STRANGER)
        # Before the signature, which is the costly part.
        if wire.kind != pb.KIND_JOIN and wire.round > self.chain.height.round + MAX_ROUNDS_AHEAD:
            raise Refused(Reason.EARLY)
        message = verified(wire, self.chain.genesis.swarm)
        if message.kind == Kind.ADDRESSES:
            raise Refused(Reason.MALFORMED, "address records belong in the DHT")
        if message.kind in (Kind.JOIN, Kind.AMENDMENT):
            # Or a liar could keep a request fresh that its signer has given up.
            if caller != message.signer:
                raise Refused(Reason.STRANGER, "a request comes from another peer than its signer")
            holder = self._applicants if message.kind == Kind.JOIN else self.amendment
            holder.hear(self.chain, message, self._context.now)
        else:
            self._place(message)

    def _place(self, message: Signed) -> None:
        if not self._expects(message.signer):
            raise Refused(Reason.STRANGER)
        height = self.chain.height
        if message.height < height:
            # Neither a refill nor a shared round waits for the empty contributions.
            is_first = message.kind == Kind.CONTRIBUTION and not message.height.pass_number
            awaited = is_first and not self.chain.sharing
            straggler = height.round - message.height.round <= (0 if awaited else LATE_ROUNDS)
            raise Refused(Reason.LATE if straggler else Reason.OTHER_ROUND)
        if message.height > height:
            early = self._early[message.signer]
            # What is not held now is pulled when its height opens.
            if (
                message.signer not in self.chain.members
                or len(message.body) > self.chain.size_limit(message.kind, message.signer)
                or len(early) >= MAX_EARLY
            ):
                raise Refused(Reason.EARLY)
            if message not in early:
                early.append(message)
        elif message.signer in self.chain.members:
            if message.kind in AGREEMENT_KINDS and (rival := self.pool.rival_of(message)):
                self.double_votes.setdefault(message.signer, (rival, message))
            self.pool.admit(message)
        else:
            raise Refused(Reason.STRANGER)

    def _expects(self, peer: PeerId) -> bool:
        return self.chain.roster.knows(peer) or peer in self._applicants

    def _fetched_commit(self) -> Commit | None:
        if not self._fetched:
            return None
        peer, wire = self._fetched.popleft()
        try:
            return self.chain.read_commit(wire)
        except Refused as refusal:
            self.count(peer, refusal.reason)
            self._fetched.clear()
            self.gave_bad_commit = peer
            return None
