"""Finds out whether a node that is far behind can skip ahead, and to where."""

import asyncio
import time
from dataclasses import dataclass, field

from dgrpo.node.daemon.inbox import Inbox
from dgrpo.node.net.libp2p import Unreachable
from dgrpo.node.net.rpc import Client, Denied
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.messages import Refused
from dgrpo.node.swarm.offers import Offer, read_offer
from dgrpo.proto.v1 import swarm_pb2 as pb

# A shorter gap is replayed.
LONG_GAP = 20
# After a peer's offer has come to nothing.
IGNORE_SECONDS = 10.0


@dataclass
class Scout:
    inbox: Inbox
    credential: bytes
    last_round: float
    # Each has been checked against this node's roster.
    offers: dict[PeerId, Offer] = field(default_factory=dict)
    _ignored_until: dict[PeerId, float] = field(default_factory=dict)

    async def finds_shortcut(self, peer: PeerId, client: Client, heard: pb.PullReply) -> bool:
        """Each peer is asked in its own task, so one that lies or dawdles holds up nothing else."""
        chain = self.inbox.chain
        gap = (
            1
            if heard.first_round > chain.height.round
            else min(LONG_GAP, chain.genesis.manifest.snapshot_every)
        )
        wanted = chain.height.round + gap <= heard.offer_round <= self.last_round
        if wanted and peer not in self.offers and self._ignored_until.get(peer, 0) < time.monotonic():
            request = pb.OfferRequest(
                round=chain.height.round,
                pass_number=chain.height.pass_number,
                credential=pb.Credential.FromString(self.credential),
            )
            try:
                offer = await asyncio.to_thread(read_offer, chain, await client.offer(request))
            except (Unreachable, Denied, Refused) as error:
                if isinstance(error, Refused):
                    self.inbox.count(peer, error.reason)
                self.ignore(peer)
            else:
                if offer.chain.height.round >= self.inbox.chain.height.round + gap:
                    self.offers[peer] = offer
        return bool(self.offers)

    def best(self) -> tuple[PeerId, Offer]:
        """The file that most peers hold, since no report vouches for a snapshot's list of chunks."""

        def holders(offer: Offer) -> int:
            return sum(_content(offer) == _content(other) for other in self.offers.values())

        return max(self.offers.items(), key=lambda each: (holders(each[1]), each[1].chain.height))

    def ignore(self, peer: PeerId, seconds: float = IGNORE_SECONDS) -> None:
        now = time.monotonic()
        self._ignored_until = {each: at for each, at in self._ignored_until.items() if at > now}
        self._ignored_until[peer] = now + seconds
        self.offers.pop(peer, None)


def _content(offer: Offer) -> object:
    # The first chunk has a snapshot's header, whose keys each member may write in another order.
    return offer.chain.height, offer.blob and offer.blob.chunks[1:]
