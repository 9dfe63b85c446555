"""Signs and sends this member's messages. Each is stored before it is sent."""

from contextlib import suppress
from itertools import islice

from dgrpo.node.protocol.consensus.pool import Pool
from dgrpo.node.protocol.context import Context
from dgrpo.node.protocol.effects import Send, Store
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.bodies import Join, encode_join
from dgrpo.node.protocol.messages.signed import Kind, Signed, sign
from dgrpo.node.protocol.messages.wire import Refused


class Outbox:
    def __init__(self, context: Context, inbox: Inbox) -> None:
        self._context = context
        self._inbox = inbox
        self._stored_pool: Pool | None = None
        self._stored_count = 0

    def has_sent(self, kind: Kind) -> bool:
        """Return whether this member has signed such a message at this height, before a restart included."""
        return self._context.me in self._inbox.pool.firsts(kind)

    def broadcast(self, kind: Kind, body: bytes = b"", view: int = 0) -> None:
        pool, message = self._inbox.pool, self._signed(kind, body, view)
        if message.id not in pool.messages:
            pool.keep(message)
        # With it goes all that it may rest on: a vote's block, contributions and earlier votes.
        start = self._stored_count if pool is self._stored_pool else 0
        self._context.emit(Store(list(islice(pool.messages.values(), start, None))))
        self._stored_pool, self._stored_count = pool, len(pool.messages)
        self._send(message)

    def ask_to_join(self, join: Join) -> None:
        """Send a request to join. It binds this node to nothing, so it is not stored."""
        self._send(self._signed(Kind.JOIN, encode_join(join)))

    def ask_to_amend(self, amendment: Amendment) -> None:
        """Send the founder's amendment, unless the next block could not hold it. It is not stored either."""
        message = self._signed(Kind.AMENDMENT, amendment.encoded)
        with suppress(Refused):
            self._inbox.amendment.hear(self._inbox.chain, message, self._context.now)
            self._send(message)

    def _send(self, message: Signed) -> None:
        others = [peer for peer in self._inbox.chain.members if peer != self._context.me]
        self._context.emit(Send(message, others))

    def _signed(self, kind: Kind, body: bytes, view: int = 0) -> Signed:
        chain = self._inbox.chain
        return sign(self._context.setup.key, chain.genesis.swarm, chain.height, kind, body, view)
