"""Limits the work that one peer can cause. What is over the limit is left unread, so the sender waits."""

import asyncio
import time

# A call costs 1, and so does each message in it.
UNITS_PER_SECOND = 200.0
BYTES_PER_UNIT = 40 * 2**10
FIELDS_PER_UNIT = 512
BURST_SECONDS = 2.0


class Allowance:
    """A token bucket that may run into debt, since a call's cost is known only once it is read."""

    def __init__(self, per_second: float = UNITS_PER_SECOND) -> None:
        self._per_second = per_second
        self._paid_off_at = 0.0
        # In all, for the operator.
        self.delayed_seconds = 0.0

    def spend(self, units: float) -> None:
        self._paid_off_at = max(self._paid_off_at, time.monotonic()) + units / self._per_second

    def spend_on_fields(self, count: int) -> None:
        """A field can be two bytes, so the price of its bytes does not cover counting it."""
        self.spend(count / FIELDS_PER_UNIT)

    @property
    def debt(self) -> float:
        """In seconds."""
        return max(0.0, self._paid_off_at - time.monotonic() - BURST_SECONDS)

    async def settled(self) -> None:
        while debt := self.debt:
            self.delayed_seconds += debt
            await asyncio.sleep(debt)
