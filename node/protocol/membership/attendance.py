"""How this node joins a swarm, and how it leaves without holding the others up."""

from dgrpo.node.errors import InputError
from dgrpo.node.protocol.chain.chain import JOIN_WINDOW
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.context import WAITING_TO_JOIN, Context
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.membership.applicants import ASK_EVERY, REQUEST_LIFE
from dgrpo.node.protocol.membership.roster import FOR_GOOD
from dgrpo.node.protocol.messages.bodies import Join
from dgrpo.node.protocol.messages.signed import Height, Kind
from dgrpo.node.protocol.outbox import Outbox
from dgrpo.node.protocol.sync.discovery import SnapshotDiscovery
from dgrpo.node.protocol.sync.peers import Peers
from dgrpo.node.swarm.identity import PeerId

# A node that is this many rounds behind a member, or fewer, has caught up.
CAUGHT_UP_ROUNDS = 2
# After a stop, a node waits for the others for at most this many times `grace` and a round.
LONGEST_LINGER = 10


class Attendance:
    def __init__(
        self, context: Context, inbox: Inbox, outbox: Outbox, peers: Peers, discovery: SnapshotDiscovery
    ) -> None:
        self._context = context
        self._inbox = inbox
        self._outbox = outbox
        self._peers = peers
        self._discovery = discovery
        # The height and time of the last request to join, and when the members will have forgotten it.
        self._asked: tuple[Height, float] | None = None
        self._request_lapses = context.now
        # When this node first asked to join, if it is still outside.
        self.asking_since: float | None = None
        self._for_good = False
        # When a node that was asked to stop goes without the swarm's consent.
        self._leave_by: float | None = None
        self._linger_until: float | None = None
        self._longest_linger = context.now
        # The round that each peer was last seen in, while this node lingers.
        self._stragglers: dict[PeerId, int] = {}
        self._round_began, self.round_seconds = context.now, 0.0

    def ask_to_join(self) -> bool:
        """Ask to join, once level with a member. Only a commit ends this step, so it returns False."""
        context, chain, links = self._context, self._inbox.chain, self._peers.links
        context.waiting("join", WAITING_TO_JOIN + "; asking {peers}", links)
        self._require_welcome()
        # Admitted any later, it would have no round left in which to give notice.
        latest = max(0, min(chain.height.round + JOIN_WINDOW, context.setup.last_round - 1))
        if (
            self._leave_by is None
            and chain.roster.barred_until(context.me) < chain.height.round <= latest
            and self._has_caught_up()
            and self._may_ask()
        ):
            self._outbox.ask_to_join(Join(context.setup.credential, int(latest)))
            self._asked = chain.height, context.now
            self.asking_since = self.asking_since or context.now
            self._request_lapses = context.now + REQUEST_LIFE + ASK_EVERY
            context.wake_by(context.now + ASK_EVERY)
        return False

    def stop(self, *, for_good: bool) -> None:
        """Leave at the end of the round, so that the others neither wait for this node nor lose a quorum."""
        self._for_good |= for_good
        if self._leave_by is None:
            self._extend_notice()

    def give_notice(self) -> None:
        """Send a leave for this pass, if the node is stopping or this is its last round."""
        chain, context = self._inbox.chain, self._context
        is_going = self._leave_by is not None or chain.height.round == context.setup.last_round
        if is_going and context.me in chain.members and not self._outbox.has_sent(Kind.LEAVE):
            self._outbox.broadcast(Kind.LEAVE, FOR_GOOD if self._for_good else b"")

    def may_go(self) -> bool:
        """Return whether a node that is stopping can go without a block that holds its leave."""
        if self._leave_by is None:
            return False
        members = self._inbox.chain.members
        if self._context.me not in members:
            # A request to join may yet be granted, and then this node has to leave like any member.
            return self._context.has_reached(self._request_lapses)
        return len(members) == 1 or self._context.has_reached(self._leave_by)

    def is_released_by(self, block: Block) -> bool:
        return self._leave_by is not None and any(leave.signer == self._context.me for leave in block.leaves)

    def round_begins(self) -> None:
        self._round_began = self._context.now

    def after_pass(self) -> None:
        """Time the round if it is over, and give a node that is stopping more time."""
        if self._context.me in self._inbox.chain.members:
            self.asking_since = None
        if not self._inbox.chain.refill:
            self.round_seconds = self._context.now - self._round_began
            self.round_begins()
        if self._leave_by is not None:
            # The swarm is moving, and a leave counts only in a round's last block.
            self._extend_notice()

    def warn_if_still_counted_on(self) -> None:
        members = self._inbox.chain.members
        if self._leave_by is not None and self._context.me in members and len(members) > 1:
            self._context.log(
                "warning", "the swarm did not agree on this node's leave in time, so it still counts on it"
            )

    def linger(self) -> bool:
        """Stay until the others have the last commit too, or they might wait for a vote that never comes."""
        context, chain = self._context, self._inbox.chain
        behind = self._peers.behind(chain.height)
        if self._linger_until is None:
            self._linger_until = context.now + self._grace
            self._longest_linger = context.now + LONGEST_LINGER * (self._grace + self.round_seconds)
        if chain.is_stopped and not self.is_stopping:
            # A peer that stays for this node learns from its pulls that it has finished.
            if not behind and (unaware := self._peers.unaware_of(chain.height)):
                context.waiting("farewell", "telling {peers} that this node has finished", unaware)
                return context.has_reached(self._linger_until)
            # Nobody else stays to serve a member that is catching up, so it is waited for while it gets on.
            rounds = {peer: at for peer, at in behind.items() if peer in chain.roster.welcome}
            if any(at > self._stragglers.get(peer, -1) for peer, at in rounds.items()):
                self._stragglers |= rounds
                self._linger_until = min(context.now + self._grace + self.round_seconds, self._longest_linger)
        context.waiting("linger", "waiting for {peers} to finish the round", behind)
        return not behind or context.has_reached(self._linger_until)

    @property
    def is_stopping(self) -> bool:
        return self._leave_by is not None

    @property
    def _grace(self) -> float:
        return self._inbox.chain.manifest.grace

    def _require_welcome(self) -> None:
        """Raise if every peer that answers denies this node, and their word is enough to go by."""
        chain, links, me = self._inbox.chain, self._peers.links, self._context.me
        deniers = [peer for peer, link in links.items() if link.denied]
        if not deniers or any(not link.trouble for link in links.values()):
            return
        # The founder decides who joins, but has no say over a node that has been a member.
        is_turned_away = chain.genesis.founder in deniers and not chain.roster.knows(me)
        if is_turned_away or self._discovery.trust.is_convinced_by(deniers, me):
            raise InputError(f"refused by {self._peers.names(deniers)}")

    def _extend_notice(self) -> None:
        self._leave_by = self._context.now + 2 * self._grace + 3 * self.round_seconds

    def _has_caught_up(self) -> bool:
        chain = self._inbox.chain
        near = range(chain.height.round, chain.height.round + CAUGHT_UP_ROUNDS + 1)
        heights = (link.height for peer, link in self._peers.links.items() if peer in chain.members)
        return any(height and height.round in near for height in heights)

    def _may_ask(self) -> bool:
        if self._asked is None or self._asked[0] != self._inbox.chain.height:
            return True
        return self._context.has_reached(self._asked[1] + ASK_EVERY)
