"""Sums up the latest rounds: each member's share of the work, and who has kept the others waiting."""

from collections import Counter, deque
from dataclasses import dataclass

from dgrpo.node.daemon.status import Delay, Work
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.swarm.identity import PeerId

WINDOW_ROUNDS = 100
# Among like members somebody is last in every round. So a member counts as slow only if this node waited
# for it for this much of its time, and this many times as long as for the quickest other member.
SLOW_FRACTION, SLOW_TIMES = 0.15, 2.0


@dataclass(frozen=True)
class _Round:
    seconds: float
    sampled: dict[PeerId, int]
    computed: dict[PeerId, int]
    waited: dict[PeerId, float]
    late: list[PeerId]


class Workload:
    def __init__(self, me: PeerId) -> None:
        self._me = me
        self._rounds: deque[_Round] = deque(maxlen=WINDOW_ROUNDS)
        self._work: Work | None = None

    def count(self, summary: RoundSummary) -> None:
        timing, senders = summary.timing, summary.senders
        self._rounds.append(
            _Round(
                sum(timing.seconds.values()) if timing else 0.0,
                {peer: tally.completions - tally.rejected for peer, tally in senders.items()},
                summary.computed,
                timing.waited_for if timing else {},
                [peer for peer, tally in senders.items() if tally.missing],
            )
        )
        self._work = None

    def work(self) -> Work | None:
        """Return the figures, which are worked out only once for each round. None before the first."""
        if self._rounds and not self._work:
            sampled, computed = Counter[PeerId](), Counter[PeerId]()
            for each in self._rounds:
                sampled.update(each.sampled)
                computed.update(each.computed)
            self._work = Work(
                rounds=len(self._rounds),
                sampled=_fractions(sampled),
                computed=_fractions(computed),
                slowed_by=self._delays(list(sampled)),
            )
        return self._work

    def _delays(self, members: list[PeerId]) -> list[Delay]:
        """Return the members that were late or have been slow, the longest waited for first."""
        late = Counter(peer for each in self._rounds for peer in each.late)
        waited = {peer: sum(each.waited.get(peer, 0.0) for each in self._rounds) for peer in members}
        seconds = sum(each.seconds for each in self._rounds) or 1.0
        # A member that has just joined, or has gone, has had little time to be waited for.
        others = [peer for peer in self._rounds[-1].sampled if peer != self._me]

        def is_slow(peer: PeerId) -> bool:
            least = min((waited[each] for each in others if each != peer), default=0.0)
            return waited[peer] >= max(SLOW_FRACTION * seconds, SLOW_TIMES * least)

        return [
            Delay(
                peer_id=peer,
                seconds=round(waited[peer], 3),
                fraction=round(waited[peer] / seconds, 4),
                late_rounds=late[peer],
            )
            for peer in sorted(members, key=waited.__getitem__, reverse=True)
            if late[peer] or is_slow(peer)
        ]


def _fractions(counts: Counter[PeerId]) -> dict[PeerId, float]:
    whole = counts.total()
    return {peer: round(count / whole, 4) for peer, count in counts.items()} if whole else {}
