"""Finds out whether a node that is far behind can skip ahead, and to which snapshot."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from dgrpo.node.protocol.context import Context, Jobs
from dgrpo.node.protocol.effects import StoreTrust
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.jobs import AskForOffer, CallFailed, Compute
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.messages.signed import Height
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.protocol.sync.offers import Claim, Offer, offer_of, read_claim
from dgrpo.node.protocol.sync.trust import SMALLEST_TRUSTED, Trust
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.proto.v1 import swarm_pb2 as pb

# A shorter gap is replayed.
LONG_GAP = 20
# A peer is asked for its offer at most this often, and again only when it has a new one.
ASK_EVERY = 1.0
# After a peer's offer has come to nothing.
IGNORE_SECONDS = 10.0
# After its file has turned out not to be what the members vouch for.
DISTRUST_SECONDS = 600.0
# How long a node that keeps every round goes without the next one before it skips ahead after all.
STARVED_SECONDS = 30.0


@dataclass
class _Inquiry:
    """Asks one peer for its latest sync point, and for those that the operator trusts."""

    jobs: Jobs
    offer_round: int


class SnapshotDiscovery:
    def __init__(self, context: Context, inbox: Inbox, stored: Trust | None) -> None:
        invited = context.setup.invited
        # A ledger from before trust was stored trusts the roster that it ends on.
        self.trust = stored or Trust(inbox.chain.height.round, inbox.chain.voters)
        if invited and (invited.round > self.trust.round or not (stored or self.trust.round)):
            self.trust = invited
        if self.trust != stored:
            context.emit(StoreTrust(self.trust))
        # The last height whose anchor no peer would give.
        self.lacks_anchor_at: Height | None = None
        # How many downloads of each peer's offers have run out of time.
        self.timeouts: Counter[PeerId] = Counter()
        self._context = context
        self._inbox = inbox
        self._inquiries: dict[PeerId, _Inquiry] = {}
        self._claims: dict[PeerId, list[Claim]] = {}
        # The round of each peer's latest sync point when it last answered.
        self._answered: dict[PeerId, int] = {}
        # The claims that are trusted, and each one's holder.
        self._offers: list[tuple[PeerId, Offer]] = []
        self._ignored_until: dict[PeerId, float] = {}
        self._failures: Counter[PeerId] = Counter()
        # A height, and since when this node has lacked what it needs to pass it.
        self._starved: tuple[Height, float] | None = None

    def took_part(self, round_number: int, voters: tuple[PeerId, ...]) -> None:
        """Trust the roster of a block that holds this node's own work."""
        is_newer = round_number >= self.trust.round and voters != self.trust.roster
        if is_newer and len({*voters, self._context.me}) >= SMALLEST_TRUSTED:
            self.trust = Trust(round_number, voters)
            self._context.emit(StoreTrust(self.trust))

    def consider(self, peer: PeerId, heard: pb.PullReply) -> None:
        """Ask a peer for its offer, if its reply to a pull shows that skipping ahead would pay."""
        chain, context, last_round = self._inbox.chain, self._context, self._context.setup.last_round
        if peer in self._inquiries or context.now < self._ignored_until.get(peer, context.now):
            return
        is_pruned = heard.first_round > chain.height.round
        if heard.offer_round > last_round and (is_pruned or chain.anchor_source):
            context.log(
                "warning",
                f"{short(peer)} may no longer have what round {chain.height.round} needs, and its snapshot "
                f"is from after --rounds {last_round:.0f}; if this node waits, raise that or leave it out",
            )
            self.ignore(peer, DISTRUST_SECONDS)
            return
        is_new = self._answered.get(peer) != heard.offer_round
        if is_new and heard.offer_round >= chain.height.round + (1 if is_pruned else self._long_gap):
            self._inquiries[peer] = _Inquiry(Jobs(context), heard.offer_round)

    def advance(self) -> None:
        """Take each inquiry as far as it can go. One peer that lies or dawdles holds up no other."""
        if over := [peer for peer, inquiry in self._inquiries.items() if self._inquire(peer, inquiry)]:
            for peer in over:
                del self._inquiries[peer]
            self._weigh_claims()

    def forget(self, peer: PeerId) -> None:
        if inquiry := self._inquiries.pop(peer, None):
            inquiry.jobs.cancel()

    def best(self) -> tuple[PeerId, Offer] | None:
        """Return an offer that is trusted and worth taking, with a peer that holds it.

        No report vouches for a snapshot's chunks, so the list that most peers give comes first.
        """
        worthwhile = [(peer, offer) for peer, offer in self._offers if self.is_worth_taking(offer)]

        def merit(choice: tuple[PeerId, Offer]) -> tuple[int, int, int]:
            peer, offer = choice
            holders = sum(_content(offer) == _content(other) for _, other in worthwhile)
            return -self._failures[peer], holders, offer.chain.height.round

        return max(worthwhile, key=merit, default=None)

    def is_worth_taking(self, offer: Offer) -> bool:
        """Return whether an offer is far ahead, or is ahead while this node cannot replay."""
        gap, setup = offer.chain.height.round - self._inbox.chain.height.round, self._context.setup
        if gap <= 0 or offer.chain.height.round > setup.last_round:
            return False
        if setup.keeps_all:
            return self._has_starved_for(STARVED_SECONDS)
        return gap >= self._long_gap or self._has_starved_for(2 * ASK_EVERY)

    def ignore(self, peer: PeerId, seconds: float = IGNORE_SECONDS) -> None:
        """Drop a peer's offer, and ask it for no other for a while."""
        self._ignored_until[peer] = self._context.now + seconds
        self._failures[peer] += 1
        self._answered.pop(peer, None)
        self._offers = [(holder, offer) for holder, offer in self._offers if holder != peer]

    @property
    def failures(self) -> int:
        """How many offers have come to nothing since the last skip."""
        return self._failures.total()

    def after_skip(self) -> None:
        self._failures.clear()
        self.timeouts.clear()

    @property
    def has_offer(self) -> bool:
        """Whether a sync point after this node's round is trusted."""
        return any(offer.chain.height.round > self._inbox.chain.height.round for _, offer in self._offers)

    @property
    def can_replay(self) -> bool:
        """Whether the open height's commit is here, with any anchor that it needs."""
        return bool(self._inbox.commit()) and self.lacks_anchor_at != self._inbox.chain.height

    @property
    def _long_gap(self) -> int:
        return min(LONG_GAP, self._inbox.chain.manifest.snapshot_every)

    def _has_starved_for(self, seconds: float) -> bool:
        height = self._inbox.chain.height
        if self.can_replay:
            return False
        if not self._starved or self._starved[0] != height:
            self._starved = height, self._context.now
        return self._context.has_reached(self._starved[1] + seconds)

    def _trusted_digests(self) -> Collection[bytes]:
        is_ahead = self.trust.digest_round > self._inbox.chain.height.round
        return sorted({self._context.setup.trusted_digest, self.trust.digest if is_ahead else b""} - {b""})

    def _inquire(self, peer: PeerId, inquiry: _Inquiry) -> bool:
        """Return whether the inquiry is over."""
        chain, claims = self._inbox.chain, []
        for wanted in (b"", *self._trusted_digests()):
            request = pb.OfferRequest(
                round=chain.height.round, credential=self._context.credential, wanted=wanted
            )
            reply = inquiry.jobs.result(AskForOffer(peer, request), wanted)
            if isinstance(reply, pb.OfferReply) and not reply.HasField("start"):
                continue
            found = (
                inquiry.jobs.result(Compute(partial(_read, reply, chain.genesis)), wanted)
                if isinstance(reply, pb.OfferReply)
                else reply
            )
            if found is None:
                return False
            if isinstance(found, CallFailed | Refused):
                if found.reason:
                    self._inbox.count(peer, found.reason)
                self.ignore(peer)
                return True
            claims.append(found)
        self._claims[peer], self._ignored_until[peer] = claims, self._context.now + ASK_EVERY
        if claims:
            self._answered[peer] = inquiry.offer_round
        return True

    def _weigh_claims(self) -> None:
        """Find the claims that the operator trusts, or that enough of the trusted roster vouch for."""
        genesis, claims = self._inbox.chain.genesis, [(p, c) for p, own in self._claims.items() for c in own]
        vouchers: dict[bytes, set[PeerId]] = {}
        for peer, claim in claims:
            # An honest peer offers only what it holds itself, so offering is vouching.
            vouchers.setdefault(claim.digest, set()).update({peer}, claim.signers)
        trusted = set(self._trusted_digests())
        if genesis.manifest.replicas != "all":
            me = self._context.me
            trusted |= {digest for digest, peers in vouchers.items() if self.trust.is_convinced_by(peers, me)}
        self._offers = []
        for peer, claim in claims:
            if claim.digest in trusted and peer in self._answered:
                try:
                    self._offers.append((peer, offer_of(claim, genesis)))
                except Refused as refusal:
                    self._inbox.count(peer, refusal.reason)
                    self.ignore(peer)


def _read(reply: pb.OfferReply, genesis: Genesis) -> Claim | Refused:
    try:
        return read_claim(reply, genesis)
    except Refused as refusal:
        return refusal


def _content(offer: Offer) -> object:
    # The first chunk has a snapshot's header, whose keys each member may write in another order.
    return offer.chain.height, offer.blob and offer.blob.chunks[1:]
