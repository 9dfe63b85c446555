"""The amendments that blocks have agreed on, and the settings that they add up to."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dgrpo.node.errors import InputError
from dgrpo.node.protocol.messages import limits
from dgrpo.node.protocol.messages.amendment import Amendment, decode_amendment
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.swarm.amendable import FORK, amended
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import Manifest

# A chain's state lists them all, and each report signs its digest.
MAX_AMENDMENTS = 1000


@dataclass(frozen=True)
class Agreed:
    # The round whose last block holds it. It takes effect in the next.
    round: int
    # As signed, since every member must write the same bytes into the chain's state.
    body: bytes

    @cached_property
    def amendment(self) -> Amendment:
        return decode_amendment(self.body)


@dataclass(frozen=True)
class Amendments:
    founding: Manifest
    agreed: tuple[Agreed, ...] = ()

    @property
    def next_number(self) -> int:
        return len(self.agreed) + 1

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The latest value of each setting that has been amended."""
        return {key: value for each in self.agreed for key, value in each.amendment.settings.items()}

    @cached_property
    def manifest(self) -> Manifest:
        return self.founding.changed(self.settings) if self.settings else self.founding

    @cached_property
    def stop_round(self) -> int | None:
        """The swarm's last round, if the founder has named one. A later stop replaces an earlier one."""
        for each in reversed(self.agreed):
            if each.amendment.stop_round is not None:
                return max(each.round, each.amendment.stop_round)
        return None

    @property
    def last_round(self) -> float:
        return math.inf if self.stop_round is None else self.stop_round

    @cached_property
    def removed(self) -> dict[PeerId, int]:
        """The last round of each peer that the founder has removed."""
        return {each.amendment.remove: each.round for each in self.agreed if each.amendment.remove}

    @cached_property
    def row_offset(self) -> int:
        """What makes the deal go on from the next row, though earlier rounds had other numbers of prompts."""
        offset, prompts = 0, self.founding.grpo.prompts
        for each in self.agreed:
            following = int(each.amendment.settings.get("grpo.prompts", prompts))
            offset, prompts = offset + each.round * (prompts - following), following
        return offset

    @cached_property
    def most_members(self) -> int:
        """The largest roster whose blocks fit the limit on a call, which is fixed when a node starts."""
        return limits.members_within(self.manifest, limits.request_bytes(self.founding))

    def in_round(self, round_number: int) -> "Amendments":
        """Return those that a round went by."""
        return Amendments(self.founding, tuple(each for each in self.agreed if each.round < round_number))

    def with_agreed(self, agreed: Agreed, members: int) -> "Amendments":
        """Return these and one more, for a roster of that size. Raises Refused if it is not allowed."""
        amendment, following = agreed.amendment, Amendments(self.founding, (*self.agreed, agreed))
        if amendment.number != self.next_number:
            reason = Reason.LATE if amendment.number < self.next_number else Reason.EARLY
            raise Refused(reason, "the amendment is not the next in order")
        if len(self.agreed) >= MAX_AMENDMENTS and following.last_round > agreed.round:
            raise Refused(
                Reason.MALFORMED, f"after {MAX_AMENDMENTS:,} amendments a swarm can only be stopped; {FORK}"
            )
        try:
            manifest = amended(self.founding, following.settings)
        except InputError as error:
            raise Refused(Reason.MALFORMED, str(error)) from None
        if following.most_members < members:
            raise Refused(
                Reason.MALFORMED,
                f"rounds of {manifest.slots:,} completions of {manifest.sampling.max_tokens:,} tokens need "
                f"larger messages than this swarm was founded for; {FORK}",
            )
        return following
