"""Compares this node's recent rounds with what the cost model says that they would take it alone."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean

from dgrpo.node.daemon.status import Speed
from dgrpo.node.metrics.cost_model import CostModel, Costs, Decoding, SamplingCosts, SumCosts, unit_of
from dgrpo.node.metrics.measures import Phase, Timing
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.protocol.chain.pieces import Piece
from dgrpo.node.round.batching import build_batch
from dgrpo.node.round.fixed_costs import measure_sampling, measure_sums, scoring_waits, spending
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.records import Completion

RECENT_ROUNDS = 20


@dataclass
class _Work:
    """What this member has done in one round, and the busy seconds that it took."""

    shares: list[tuple[Share, Sequence[Completion], float]] = field(default_factory=list)
    # Each with whether it is of the round's first step.
    pieces: list[tuple[range, bool]] = field(default_factory=list)
    computing: float = 0.0
    scored: int = 0
    scoring: float = 0.0
    updating: float = 0.0
    # The pieces of all the round's steps, whoever computed them. 0 where the update is not shared.
    sums: int = 0
    is_live: bool = False


class Speedometer:
    """Only the worker's thread calls it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._work = _Work()
        self._members = 0
        self._fixed: tuple[SamplingCosts, SumCosts] | None = None
        # By round, each an amount of work and its seconds. They outlast the rounds in which there is none.
        self._sampling: deque[tuple[Decoding, float]] = deque(maxlen=RECENT_ROUNDS)
        self._gradients: deque[tuple[float, float]] = deque(maxlen=RECENT_ROUNDS)
        self._scores: deque[tuple[float, float]] = deque(maxlen=RECENT_ROUNDS)
        self._rounds: deque[Timing] = deque(maxlen=RECENT_ROUNDS)
        self._waits = scoring_waits(trainer)

    def sampled(self, share: Share, completions: Sequence[Completion], seconds: float) -> None:
        self._work.is_live = True
        self._work.shares += [(share, completions, seconds)] if completions else []

    @contextmanager
    def checking_own(self, slots: int) -> Iterator[None]:
        """Time a verdict on this member's own share. As in a member alone, it verifies no token."""
        with spending(self._trainer) as spent:
            yield
        self._work.scored += slots
        self._work.scoring += spent.wall if self._waits else spent.busy

    @contextmanager
    def computing(self, pieces: Sequence[Piece], step: int) -> Iterator[None]:
        trainer, work = self._trainer, self._work
        before = trainer.reward_watch.seconds
        with spending(trainer) as spent:
            yield
        scoring = trainer.reward_watch.seconds - before
        scoring *= 1 if self._waits or not scoring else spent.busy / spent.wall
        work.pieces += [(each.units, not step) for each in pieces]
        work.computing += min(spent.busy, spent.wall - scoring) if self._waits else spent.busy - scoring
        if scoring:
            work.scored += sum(len(each.slots(trainer.manifest)) for each in pieces)
            work.scoring += scoring

    @contextmanager
    def updating(self, sums: int) -> Iterator[None]:
        with spending(self._trainer) as spent:
            yield
        self._work.updating += spent.busy
        self._work.sums += sums

    def end_round(self, timing: Timing, members: int, *, keeps_up: bool) -> Speed | None:
        """Add to a round's timing what it would take alone, and return the speed of the recent rounds.

        Unless the node `keeps_up` with a swarm, a round in which it did not sample was only replayed.
        """
        work, self._work = self._work, _Work()
        timing.alone_seconds = self._alone(work) if members > 1 else None
        # The first round with a roster includes warming up, or waiting for a newcomer.
        if members != self._members:
            self._members = members
            self._rounds.clear()
        elif work.is_live or (keeps_up and members > 1):
            self._rounds.append(timing)
        if not self._rounds:
            return None
        known = [each for each in self._rounds if each.alone_seconds]
        seconds = fmean(sum(each.seconds.values()) for each in known or self._rounds)
        alone = fmean(each.alone_seconds or 0 for each in known) if known else None
        phases: defaultdict[Phase, float] = defaultdict(float)
        for each in known or self._rounds:
            for phase, own in each.seconds.items():
                phases[phase] += own / len(known or self._rounds)
        return Speed(
            phases={phase: round(own, 4) for phase, own in phases.items()},
            rounds=len(known or self._rounds),
            round_seconds=seconds,
            alone_seconds=alone,
            speedup=alone and alone / seconds,
        )

    def _groups(self, share: Share, completions: Sequence[Completion]) -> list[Group]:
        trainer, groups = self._trainer, []
        for _, numbered in groupby(zip(share, completions, strict=False), lambda each: each[0].prompt):
            slots, own = zip(*numbered, strict=True)
            limit = trainer.manifest.sampling.max_tokens
            texts = tuple(each.tokens or trainer.model.encode_completion(each.text, limit) for each in own)
            groups.append(Group(trainer.prompts([trainer.row(slots[0].row)])[0], texts, ()))
        return groups

    def _alone(self, work: _Work) -> float | None:
        """Return the seconds that the last round would take alone, or None until each part has been timed."""
        trainer, manifest = self._trainer, self._trainer.manifest
        if work.shares and not self._fixed:
            self._fixed = measure_sampling(trainer), measure_sums(trainer)
        if not self._fixed:
            return None
        (sampling, sums), updates = self._fixed, manifest.grpo.updates
        self._sampling += [
            (sampling.work(manifest, self._groups(share, own)), seconds)
            for share, own, seconds in work.shares
        ]
        self._scores += [(work.scored, work.scoring)] if work.scored else []
        if not (groups := build_batch(trainer, trainer.last_entries)):
            return None
        # With a cost of 1 for a token, the model counts the tokens that the pieces were worth.
        counting = CostModel(manifest, Costs(sampling, trained_token=1), trainer.checks_in_pieces)
        if tokens := sum(
            counting.piece([each for each in groups if unit_of(manifest, each) in units], is_first_step=first)
            for units, first in work.pieces
        ):
            self._gradients.append((tokens, max(0, work.computing - len(work.pieces) * sums.encoding)))
        if work.sums and counting.gradient(groups) and not self._gradients:
            return None
        costs = Costs(
            sampling.fitted(self._sampling),
            score=_rate(self._scores),
            # An update that is not shared is the very one that a lone member makes, so it is taken whole.
            trained_token=_rate(self._gradients) if work.sums else 0,
            optimiser=max(0, work.updating - work.sums * sums.decoding) / updates,
        )
        return round(replace(counting, costs=costs).round(groups, 1).seconds, 4)


def _rate(timed: Sequence[tuple[float, float]]) -> float:
    return sum(seconds for _, seconds in timed) / sum(amount for amount, _ in timed) if timed else 0.0
