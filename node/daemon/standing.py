"""How far this node's own model has come, and what was measured on the way."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from dgrpo.node.daemon.evidence import StrikeRecord
from dgrpo.node.daemon.status import Speed
from dgrpo.node.daemon.stopwatch import Stopwatch
from dgrpo.node.daemon.workload import Workload
from dgrpo.node.metrics.measures import Alarm, Evaluation, RoundSummary, Tally, total
from dgrpo.node.protocol.context import Activity
from dgrpo.node.swarm.identity import PeerId


class Standing:
    def __init__(self, me: PeerId) -> None:
        self.round = self.first_round = 0
        self.weights_digest = ""
        self.halted_at: int | None = None
        self.held_out: dict[int, Evaluation] = {}
        # Work of the model's that the status shows in place of the member's own activity.
        self.activity: Activity | None = None
        self.anchor_bytes = 0
        self.totals: dict[PeerId, Tally] = {}
        self.strike_records: dict[PeerId, StrikeRecord] = {}
        self.workload = Workload(me)
        self.last = Tally()
        self.last_with_signal: RoundSummary | None = None
        self.alarm: Alarm | None = None
        self.alarm_round: int | None = None
        self.stopwatch = Stopwatch()
        self.speed: Speed | None = None
        # Whether it is a member that is not catching up, as the monitor last found.
        self.keeps_up = False
        # Whether it has left the swarm, and only measures its last round.
        self.is_stopping = False
        self._counted_round = 0

    @contextmanager
    def doing(self, text: str) -> Iterator[None]:
        """Show this activity in the status while the block lasts."""
        self.activity = Activity(text, time.monotonic())
        try:
            yield
        finally:
            self.activity = None

    def count(self, summary: RoundSummary) -> None:
        """Add a round to the totals, unless a resumed node is applying it again."""
        if summary.round > self._counted_round:
            self._counted_round, self.last = summary.round, total(summary.senders.values())
            self.workload.count(summary)
            self.anchor_bytes += summary.anchor_bytes
            self.last_with_signal = summary if summary.stability else self.last_with_signal
            self.alarm = summary.alarm
            self.alarm_round = self.alarm_round or (summary.round if summary.alarm else None)
            for sender, tally in summary.senders.items():
                self.totals[sender] = total([self.totals.get(sender, Tally()), tally])
