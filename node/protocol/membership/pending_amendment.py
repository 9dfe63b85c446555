"""Holds the founder's amendment until a round's last block can take it."""

from contextlib import suppress

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.membership.applicants import REQUEST_LIFE
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.protocol.messages.wire import Refused


class PendingAmendment:
    """Like a request to join, it lapses unless the founder repeats it, so that it can be withdrawn."""

    def __init__(self) -> None:
        self._heard: tuple[Signed, float] | None = None

    def hear(self, chain: Chain, message: Signed, now: float) -> None:
        """Hold an amendment, or raise Refused."""
        chain.with_amendment(chain.roster, message)
        self._heard = message, now

    def admissible(self, chain: Chain, joins: list[Signed], now: float) -> Signed | None:
        """Return the amendment if the next block can hold it beside these requests to join."""
        if self._heard and now - self._heard[1] < REQUEST_LIFE:
            with suppress(Refused):
                chain.with_amendment(chain.with_joins(joins), self._heard[0])
                return self._heard[0]
        return None
