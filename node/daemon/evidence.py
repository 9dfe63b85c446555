"""What each cheat was struck for. It is kept in the ledger's notes, so it outlives the rounds themselves."""

from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from dgrpo.node.metrics.measures import Rejection, RoundSummary, Tally
from dgrpo.node.protocol.chain.strikes import EQUIVOCATION
from dgrpo.node.swarm.identity import PeerId

NOTE_PREFIX = "strikes of "
STRIKES_KEPT = 5


class StrikeRecord(BaseModel):
    """One peer's latest strikes by round, and its totals at the last of them."""

    strikes: dict[int, Rejection] = {}
    tally: Tally = Tally()

    def with_strikes(self, strikes: Mapping[int, Rejection]) -> "StrikeRecord":
        latest = sorted({**self.strikes, **strikes}.items())[-STRIKES_KEPT:]
        return StrikeRecord(strikes=dict(latest), tally=self.tally)


def strikes_in(summary: RoundSummary) -> dict[PeerId, Rejection]:
    """Return what each peer that was struck in a round had done."""
    # Objections to single completions have a slot and no cause, and never strike.
    refusals = {each.sender: each for each in summary.rejections if each.cause or each.prompt is None}
    return {
        # Only signing twice is struck without a refusal.
        peer: refusals.get(peer) or Rejection(sender=peer, check=EQUIVOCATION)
        for peer, tally in summary.senders.items()
        if tally.strikes
    }


def stored_records(notes: Mapping[str, bytes]) -> dict[PeerId, StrikeRecord]:
    """Return the records among a ledger's notes. A damaged one is left out, since no weights depend on it."""
    records = {}
    for name, json in notes.items():
        if name.startswith(NOTE_PREFIX):
            with suppress(ValidationError):
                records[name.removeprefix(NOTE_PREFIX)] = StrikeRecord.model_validate_json(json)
    return records
