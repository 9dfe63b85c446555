"""Writes the ledger's notes on rounds: the cheats' strikes, and a recent question with its answers."""

import math
import time
from itertools import groupby

from dgrpo.node.daemon.evidence import NOTE_PREFIX, StrikeRecord, stored_records, strikes_in
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.metrics.samples import RECENT_NOTE, Sample, answer_of
from dgrpo.node.round.batching import Entry
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.ledger import Ledger

# The question stays this long however quick the rounds are, so that it can be read.
QUESTION_SECONDS = 10.0


class Notebook:
    def __init__(self, ledger: Ledger, standing: Standing) -> None:
        self._ledger = ledger
        self._standing = standing
        self._sample: Sample | None = None
        self._sample_kept_at = -math.inf
        standing.strike_records = stored_records(ledger.notes())

    def note_strikes(self, summary: RoundSummary) -> None:
        """Store a round's strikes, unless that has been done. The standing must have counted the round."""
        records = self._standing.strike_records
        for peer, rejection in strikes_in(summary).items():
            record = records.get(peer, StrikeRecord())
            if summary.round > max(record.strikes, default=0):
                records[peer] = record = record.with_strikes({summary.round: rejection})
                record.tally = self._standing.totals[peer]
                self._ledger.keep_note(NOTE_PREFIX + peer, record.model_dump_json())

    def note_question(self, trainer: Trainer, round_number: int) -> None:
        """Take a question from the round that the trainer has just applied, and store it if one is due."""
        self._sample = widest_group(trainer, round_number) or self._sample
        if time.monotonic() - self._sample_kept_at >= QUESTION_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._sample:
            self._ledger.keep_note(RECENT_NOTE, self._sample.model_dump_json())
            self._sample, self._sample_kept_at = None, time.monotonic()


def widest_group(trainer: Trainer, round_number: int) -> Sample | None:
    """Return the best and worst answers of the last round's group whose rewards differ most, if any."""

    def reward(entry: Entry) -> float:
        return entry.score.reward or 0.0

    scored = (e for e in trainer.last_entries if e.score.reward is not None and not e.score.objections)
    groups = [list(own) for _, own in groupby(scored, lambda each: (each.slot.prompt, each.completion.row))]
    if not groups:
        return None
    pairs = ((max(group, key=reward), min(group, key=reward)) for group in groups)
    best, worst = max(pairs, key=lambda pair: reward(pair[0]) - reward(pair[1]))
    question = trainer.row(best.completion.row).question
    answers = [
        answer_of(question, each.completion.text, each.score.reward, each.sender)
        for each in ([best] if best is worst else [best, worst])
    ]
    return Sample(round=round_number, answers=answers)
