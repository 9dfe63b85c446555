"""How fast this member samples, computes pieces and fetches sums."""

from dataclasses import dataclass

from dgrpo.node.protocol.chain.speeds import MAX_SPEED, TOO_SLOW
from dgrpo.node.protocol.messages.blobs import SMALLEST_CHUNK

# A member with no share is not timed. Its claim grows by this each round, until it earns a slot and is.
HOPE = 1.1
# It grows half as fast each time that the member is then left without one again, down to this fraction.
LEAST_HOPE = 1 / 32
# Until a piece has been timed, a slot's gradient is taken to cost this many times its sampling.
GRADIENT_TIMES = 2
# Work that is cut short may have waited for other jobs, so it shows no more of a slowdown than this.
MOST_SLOWDOWN = 2 * TOO_SLOW
# A member at work wakes this often. After a gap of `FROZEN_SECONDS`, its process has been stopped or asleep.
HEARTBEAT_SECONDS, FROZEN_SECONDS = 1.0, 5.0


class WorkTimer:
    """Times a member's work on some slots. The time says nothing of the machine unless it `is_unbroken`."""

    def __init__(self, slots: int, now: float) -> None:
        self.slots = slots
        self.began = self._last_seen = now
        self.is_over = False
        self.is_unbroken = True

    def note_running(self, now: float) -> bool:
        """Note that the process runs, and return whether it has done so throughout."""
        self.is_unbroken &= now - self._last_seen < FROZEN_SECONDS
        self._last_seen = now
        return self.is_unbroken


@dataclass
class Pace:
    # As last timed: sampling, and the gradient. A piece without signal costs little, so that falls slowly.
    seconds_per_slot: float = 0.0
    gradient_seconds_per_slot: float = 0.0
    _seconds_per_byte: float = 0.0
    _claim: float = 0.0
    _hope: float = 2.0
    _rounds_at_work: int = 1

    @property
    def speed(self) -> int:
        """The speed to claim, in slots an hour, or 0 before this member has been timed."""
        return min(max(1, round(self._claim)), MAX_SPEED) if self._claim else 0

    def sampled(self, slots: int, seconds: float, *, is_shared: bool = False) -> None:
        """Note how long a share took. Where the update is shared, a slot's gradient counts in the claim."""
        self.seconds_per_slot = seconds / slots
        self._rounds_at_work += 1
        timed = 3600 / (self.seconds_per_slot + (self.seconds_to_compute(1) if is_shared else 0))
        # Mixed with the last, since a round's completions may be long or short.
        self._claim = (timed * (self._claim if self._rounds_at_work > 1 and self._claim else timed)) ** 0.5

    def computed(self, slots: int, seconds: float) -> None:
        self.gradient_seconds_per_slot = max(seconds / slots, self.gradient_seconds_per_slot / 2)

    def overran(self, slots: int, seconds: float, *, is_gradient: bool, is_shared: bool) -> None:
        """Note work that the round went on without, if it had already taken longer than is usual here."""
        usual = self.seconds_to_compute(slots) if is_gradient else self.seconds_per_slot * slots
        if seconds > usual > 0 and is_gradient:
            self.computed(slots, min(seconds, MOST_SLOWDOWN * usual))
        elif seconds > usual > 0:
            self.sampled(slots, min(seconds, MOST_SLOWDOWN * usual), is_shared=is_shared)

    def idled(self, recorded: int) -> None:
        """Note a round without a share. After a restart, go on from the speed in the ledger."""
        if self._rounds_at_work:
            self._hope = 1.0 if self._rounds_at_work > 3 else max(LEAST_HOPE, self._hope / 2)
        self._rounds_at_work = 0
        self._claim = min((self._claim or recorded) * HOPE**self._hope, MAX_SPEED)

    def seconds_to_compute(self, slots: int) -> float:
        """Return how long a piece of this size would take, or 0 if nothing has been timed."""
        return slots * (self.gradient_seconds_per_slot or GRADIENT_TIMES * self.seconds_per_slot)

    def fetched(self, size: int, seconds: float, *, is_whole: bool = True) -> None:
        """Note how long a sum took, or had taken when it was given up."""
        # A small one's time is all delay.
        timed = seconds / max(size, SMALLEST_CHUNK)
        if size >= SMALLEST_CHUNK or timed < self._seconds_per_byte or not is_whole:
            self._seconds_per_byte = timed if is_whole else max(timed, self._seconds_per_byte)

    def seconds_to_fetch(self, size: int) -> float:
        return max(size, SMALLEST_CHUNK) * self._seconds_per_byte
