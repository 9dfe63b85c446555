"""Chooses the peers to keep links to, and pulls from each what its pushes did not bring."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from dgrpo.node.protocol.chain.rules import CURRENT, mismatch
from dgrpo.node.protocol.consensus.pool import Pool
from dgrpo.node.protocol.context import Context, Handle
from dgrpo.node.protocol.effects import Connect
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.jobs import CallFailed, Pull
from dgrpo.node.protocol.messages.limits import MAX_COMMITS, MAX_HAVE, MAX_PULLED
from dgrpo.node.protocol.messages.signed import Height
from dgrpo.node.protocol.sync.discovery import SnapshotDiscovery
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.manifest import MAX_MEMBERS
from dgrpo.proto.v1 import swarm_pb2 as pb

PULL_EVERY = 1.0
# A node that does not vote learns of commits only by pulling, so it asks more often.
FOLLOW_EVERY = 0.2
# A caller outside the roster that has been silent for this long has gone.
FOLLOWER_SILENCE = 10.0
# How long one peer has to send commits before a second is asked. It doubles for each further peer.
COMMITS_SECONDS = 2.0
# A peer that claims to be ahead and gives no commit is not asked for one again for this long.
BARREN_SECONDS = 3.0


@dataclass
class _OpenPull:
    handle: Handle[pb.PullReply | CallFailed]
    started: float
    pool: Pool
    wants_commits: bool


@dataclass
class Link:
    """What is known of one peer from pulling."""

    # The peer's own word, used only to pace this node.
    height: Height | None = None
    first_round: int = 0
    offer_round: int = 0
    latency: float | None = None
    # Why the last pull failed, and whether the peer itself said no.
    trouble: str | None = None
    denied: bool = False
    # Whether it hears from another node with this one's key.
    key_in_use: bool = False
    # The height that this node gave in its last finished pull.
    told: Height | None = None
    pull: _OpenPull | None = None
    next_pull: float | None = None
    # When it was last asked for commits, and until when it is not to be asked again.
    asked_at: float = -math.inf
    barren_until: float = -math.inf

    @property
    def answers(self) -> bool:
        return self.latency is not None

    def is_ahead_of(self, height: Height) -> bool:
        return self.height is not None and self.height > height


class Peers:
    def __init__(self, context: Context, inbox: Inbox, discovery: SnapshotDiscovery) -> None:
        self.links: dict[PeerId, Link] = {}
        self.address_book: frozenset[PeerId] = frozenset()
        # Whether this node and the members that answer it make a quorum.
        self.has_quorum = False
        self._context = context
        self._inbox = inbox
        self._discovery = discovery
        self._followers: dict[PeerId, tuple[Height, float]] = {}
        self._is_cut_off = False

    def receive(self) -> None:
        """Take in the replies to pulls that have arrived."""
        for peer, link in self.links.items():
            if (pull := link.pull) and (reply := pull.handle.result) is not None:
                if isinstance(reply, pb.PullReply) and (cause := mismatch(reply.rules)):
                    reply = CallFailed(cause)
                self._note(peer, link, reply, self._context.now - pull.started)
                if isinstance(reply, pb.PullReply):
                    self._take(peer, link, pull, reply)
                is_unhurried = link.trouble or self._context.me in self._inbox.chain.voters
                link.pull, link.told = None, pull.pool.chain.height
                link.next_pull = self._context.now + (PULL_EVERY if is_unhurried else FOLLOW_EVERY)
        self._discovery.advance()
        self._review_contact()

    def poll(self) -> None:
        """Open and close links as the roster requires, and start the pulls that are due."""
        self._review_contact()
        if (wanted := self._wanted()) != self.links.keys():
            for peer in self.links.keys() - wanted:
                self._discovery.forget(peer)
                if pull := self.links[peer].pull:
                    self._context.cancel(pull.handle)
            self.links = {peer: self.links.get(peer) or Link() for peer in sorted(wanted)}
            self._context.emit(Connect(wanted))
        if source := self._source_of_commits():
            self._pull(source, wants_commits=True)
        for peer, link in self.links.items():
            if not link.pull and (link.next_pull is None or self._context.has_reached(link.next_pull)):
                self._pull(peer, wants_commits=False)

    def saw_height(self, peer: PeerId, height: Height) -> None:
        """Note the height from which a peer has pulled."""
        if link := self.links.get(peer):
            link.height = height
            return
        self._followers.pop(peer, None)
        self._followers[peer] = (height, self._context.now)
        if len(self._followers) > MAX_MEMBERS:
            del self._followers[next(iter(self._followers))]

    def reachable(self) -> list[PeerId]:
        return [peer for peer, link in self.links.items() if not link.trouble]

    def heard_from_all(self) -> bool:
        """Return whether a pull from each peer has been answered or has failed."""
        links = (self.links.get(peer) for peer in self._wanted())
        return all(link and (link.answers or link.trouble) for link in links)

    def behind(self, height: Height) -> dict[PeerId, int]:
        """Return the round of each peer in reach that is before this height, in the roster or not."""
        heights = {peer: self.links[peer].height or Height(-1) for peer in self.reachable()} | {
            peer: theirs
            for peer, (theirs, at) in self._followers.items()
            if theirs < height
            and peer not in self.links
            and not self._context.has_reached(at + FOLLOWER_SILENCE)
        }
        return {peer: theirs.round for peer, theirs in heights.items() if theirs < height}

    def unaware_of(self, height: Height) -> list[PeerId]:
        """Return the peers in reach that have yet to hear that this node is at this height."""
        return [peer for peer in self.reachable() if self.links[peer].told != height]

    def seen_at(self, height: Height) -> set[PeerId]:
        """Return the peers that have said that they are at this height."""
        followers = {peer for peer, (theirs, _) in self._followers.items() if theirs == height}
        return followers | {peer for peer, link in self.links.items() if link.height == height}

    def names(self, peers: Iterable[PeerId]) -> str:
        """Return the peers' names for the operator, each with the reason if it cannot be reached."""

        def name(peer: PeerId) -> str:
            trouble = self.links[peer].trouble if peer in self.links else None
            return (
                "this node"
                if peer == self._context.me
                else short(peer) + (f" ({trouble})" if trouble else "")
            )

        return ", ".join(map(name, peers))

    def _wanted(self) -> frozenset[PeerId]:
        peers = frozenset(self._inbox.chain.members)
        if self._context.me not in peers or self._is_cut_off:
            # While this node is behind, its roster may name only members that have long gone.
            peers |= self.address_book
        return peers - {self._context.me}

    def _review_contact(self) -> None:
        """Find whether the roster is out of reach. After a crash, it may be one that no longer exists."""
        chain = self._inbox.chain
        links = [link for peer in chain.voters if (link := self.links.get(peer))]
        self.has_quorum = (self._context.me in chain.voters) + sum(
            link.answers for link in links
        ) >= chain.quorum
        lacks_quorum = len(chain.voters) - sum(link.trouble is not None for link in links) < chain.quorum
        # Members that have yet to answer or fail change nothing.
        self._is_cut_off = lacks_quorum or (self._is_cut_off and not self.has_quorum)

    def _source_of_commits(self) -> PeerId | None:
        """Return the peer to ask for commits now, if any. They take turns, so each is fetched about once."""
        inbox, context = self._inbox, self._context
        if inbox.commit():
            return None
        if link := self.links.get(inbox.gave_bad_commit or ""):
            link.barren_until, inbox.gave_bad_commit = context.now + BARREN_SECONDS, None
        height = inbox.chain.height
        able = [
            peer
            for peer, link in self.links.items()
            if link.is_ahead_of(height)
            and link.first_round <= height.round
            and not (link.pull or link.trouble)
            and context.has_reached(link.barren_until)
        ]
        pulls = (link.pull for link in self.links.values())
        asked = [each.started for each in pulls if each and each.wants_commits and each.pool is inbox.pool]
        if not able or (
            asked and not context.has_reached(max(asked) + COMMITS_SECONDS * 2 ** (len(asked) - 1))
        ):
            return None
        return min(able, key=lambda peer: self.links[peer].asked_at)

    def _take(self, peer: PeerId, link: Link, pull: _OpenPull, reply: pb.PullReply) -> None:
        if pull.wants_commits and not reply.commits:
            link.barren_until = self._context.now + BARREN_SECONDS
        if pull.pool is self._inbox.pool:
            for wire in reply.messages[:MAX_PULLED]:
                self._inbox.take(peer, wire)
            if pull.wants_commits:
                self._inbox.take_commits(peer, reply.commits[:MAX_COMMITS])

    def _pull(self, peer: PeerId, *, wants_commits: bool) -> None:
        pool, link = self._inbox.pool, self.links[peer]
        if wants_commits:
            link.asked_at = self._context.now
        request = pb.PullRequest(
            round=pool.chain.height.round,
            pass_number=pool.chain.height.pass_number,
            have=islice(reversed(pool.messages), MAX_HAVE),
            credential=self._context.credential,
            instance=self._context.setup.instance,
            rules=CURRENT.version,
            wants_commits=wants_commits,
        )
        link.pull = _OpenPull(
            self._context.start(Pull(peer, request)), self._context.now, pool, wants_commits
        )

    def _note(self, peer: PeerId, link: Link, reply: pb.PullReply | CallFailed, latency: float) -> None:
        if isinstance(reply, CallFailed):
            link.trouble, link.denied, link.latency, link.key_in_use = reply.cause, reply.denied, None, False
            if reply.reason:
                self._inbox.count(peer, reply.reason)
        else:
            link.trouble, link.denied, link.latency, link.key_in_use = None, False, latency, reply.key_in_use
            link.height = Height(reply.round, reply.pass_number)
            link.first_round, link.offer_round = reply.first_round, reply.offer_round
            self._discovery.consider(peer, reply)
