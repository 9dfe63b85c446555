"""Moves calls from a relay to a direct connection, for which p2pd punches a hole through the routers.

That is libp2p's DCUtR, over TCP. p2pd believes its outer address only once four hosts with different IP
addresses have reported it, and has no setting for that number.
"""

import asyncio
import time

from dgrpo.node.net.addresses import is_public
from dgrpo.node.net.libp2p import Host
from dgrpo.node.swarm.identity import PeerId

CHECK_EVERY = 5.0
# Long enough for p2pd's own three attempts.
FIRST_RETRY_AFTER = 30.0
RETRY_EVERY = 30 * 60.0


class HolePunching:
    """Watches the streams that this node has opened through a relay."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._retry_at: dict[PeerId, float] = {}

    async def watch(self, peer: PeerId, relayed: asyncio.StreamWriter) -> None:
        """Close a relayed stream once the peer is connected directly, so that gRPC opens a new one there.

        p2pd punches only when a relayed connection is new, and a node that has just started does not know
        its outer address yet. So the connection is dropped now and then, and the next call makes a new one.
        """
        self._retry_at.setdefault(peer, time.monotonic() + FIRST_RETRY_AFTER)
        while not relayed.is_closing():
            await asyncio.sleep(CHECK_EVERY)
            if peer in await self._host.connected(directly=True):
                self.forget(peer)
                relayed.close()
            elif self._is_due(peer) and any(map(is_public, await self._host.addresses())):
                self._retry_at[peer] = time.monotonic() + RETRY_EVERY
                await self._host.disconnect(peer)

    def forget(self, peer: PeerId) -> None:
        self._retry_at.pop(peer, None)

    def _is_due(self, peer: PeerId) -> bool:
        return peer in self._retry_at and time.monotonic() >= self._retry_at[peer]
