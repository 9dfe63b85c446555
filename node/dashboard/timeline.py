"""Reads the ledger's round summaries, evaluations and notes, and keeps only what the page shows."""

from collections import deque
from collections.abc import Collection
from contextlib import suppress

from pydantic import ValidationError

from dgrpo.node.daemon.evidence import StrikeRecord, stored_records, strikes_in
from dgrpo.node.metrics.measures import Evaluation, Rejection, RoundSummary, total
from dgrpo.node.metrics.samples import LATEST_NOTE, RECENT_NOTE, START_NOTE, Sample
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import Ledger, damaged
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.swarm.identity import PeerId

REJECTIONS_SHOWN = 20
ROSTER_CHANGES_KEPT = 100
# Among a round's figures, an attack's success rate has this prefix and then the attack's name.
SUCCESS_PREFIX = "success of "
# Likewise for a reward function's mean.
REWARD_PREFIX = "reward from "

Figures = dict[str, float | None]


class Timeline:
    """The figures of each round that the ledger keeps, what the model wrote, and who cheated."""

    def __init__(self) -> None:
        self.genesis: Genesis | None = None
        self.rounds: dict[int, Figures] = {}
        # Each comes with its round number, and the newest is first.
        self.rejections: deque[tuple[int, Rejection]] = deque(maxlen=REJECTIONS_SHOWN)
        self.held_out: dict[int, Evaluation] = {}
        # By the name of its note.
        self.samples: dict[str, Sample] = {}
        self.strike_records: dict[PeerId, StrikeRecord] = {}
        # A peer's first or last round as a member, and whether it is the first.
        self.roster_changes: deque[tuple[int, PeerId, bool]] = deque(maxlen=ROSTER_CHANGES_KEPT)
        self._members: set[PeerId] = set()

    @property
    def last_round(self) -> int:
        return next(reversed(self.rounds), 0)

    def sum_of(self, name: str) -> int:
        """Return the total of one figure over all the rounds."""
        return int(sum(figures[name] or 0 for figures in self.rounds.values()))

    def read_new_rounds(self, home: Home, measured: Collection[int] = ()) -> None:
        """Add the rounds that are new in the ledger, and drop those that it has pruned.

        The evaluations are read again only if a round in `measured` is new.
        """
        with read_only_ledger(home) as ledger:
            self.genesis = self.genesis or ledger.genesis()
            self._read_notes(ledger)
            if not self.held_out.keys() >= set(measured):
                self._read_evaluations(ledger)
            first = ledger.first_round()
            self.rounds = {at: figures for at, figures in self.rounds.items() if at >= first}
            for stored in ledger.summaries(after=max(self.last_round, first - 1)):
                try:
                    summary = RoundSummary.model_validate_json(stored)
                except ValidationError:
                    raise damaged(self.last_round + 1, "its summary is unreadable") from None
                self._add(summary)

    def _add(self, summary: RoundSummary) -> None:
        at, members = summary.round, set(summary.senders)
        if at - 1 in self.rounds:
            self.roster_changes += [(at - 1, peer, False) for peer in sorted(self._members - members)]
            self.roster_changes += [(at, peer, True) for peer in sorted(members - self._members)]
        self.rounds[at], self._members = _figures(summary), members
        self.rejections.extendleft((at, each) for each in summary.rejections)
        # The homes of earlier releases have no notes, so their strikes are only here.
        for peer, rejection in strikes_in(summary).items():
            self._add_strikes(peer, {at: rejection})

    def _add_strikes(self, peer: PeerId, strikes: dict[int, Rejection]) -> None:
        self.strike_records[peer] = self.strike_records.get(peer, StrikeRecord()).with_strikes(strikes)

    def _read_notes(self, ledger: Ledger) -> None:
        notes = ledger.notes()
        for peer, record in stored_records(notes).items():
            self._add_strikes(peer, record.strikes)
        for name in notes.keys() & {RECENT_NOTE, START_NOTE, LATEST_NOTE}:
            with suppress(ValidationError):
                self.samples[name] = Sample.model_validate_json(notes[name])

    def _read_evaluations(self, ledger: Ledger) -> None:
        for at, stored in ledger.evaluations().items():
            try:
                if at not in self.held_out:
                    self.held_out[at] = Evaluation.model_validate_json(stored)
            except ValidationError:
                raise damaged(at, "its evaluation is unreadable") from None


def _figures(summary: RoundSummary) -> Figures:
    tally = total(summary.senders.values())
    dealt = tally.completions + tally.missing
    figures: Figures = {
        "reward": tally.reward,
        "length": tally.length,
        "completions": tally.completions,
        "rejected": tally.rejected,
        "rejected_fraction": tally.rejected_fraction,
        "missing_fraction": tally.missing / dealt if dealt else None,
        "gradient_norm": summary.gradient_norm if summary.steps else None,
        "alarm": summary.alarm is not None,
        **{REWARD_PREFIX + function: mean for function, mean in tally.rewards.items()},
        **{SUCCESS_PREFIX + attack: rate for attack, rate in tally.asr.items() if rate is not None},
    }
    if summary.stability:
        figures |= summary.stability.model_dump(exclude={"tokens", "rho_buckets"})
        if summary.stability.rho_mean is not None:
            figures["rho_excess"] = summary.stability.rho_mean - 1
    return figures
