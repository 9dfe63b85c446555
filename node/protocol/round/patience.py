"""Limits the time that one member's silence can cost the others."""

from collections.abc import Callable, Iterable

from dgrpo.node.swarm.identity import PeerId

# A member may keep the others waiting in vain for `grace` this many times over.
FULL_WAITS = 3
# After that, for this fraction of the time.
EARNED_FRACTION = 0.02


class Patience:
    """Only a wait that ends without the message is charged, so a slow member that delivers loses nothing."""

    def __init__(self, grace: Callable[[], float]) -> None:
        """`grace` returns the seconds, which the founder may amend."""
        self._grace = grace
        # The seconds that each peer had left, and when.
        self._credit: dict[PeerId, tuple[float, float]] = {}

    @property
    def grace(self) -> float:
        return self._grace()

    def grace_for(self, peers: Iterable[PeerId], now: float) -> float:
        """Return how much of `grace` is left for the one of these peers that has most."""
        return min(self.grace, max((self._left(peer, now) for peer in peers), default=0.0))

    def charge(self, peers: Iterable[PeerId], seconds: float, now: float) -> None:
        for peer in peers:
            self._credit[peer] = max(0.0, self._left(peer, now) - min(seconds, self.grace)), now

    def _left(self, peer: PeerId, now: float) -> float:
        most = FULL_WAITS * self.grace
        left, then = self._credit.get(peer, (most, now))
        return min(most, left + EARNED_FRACTION * (now - then))
