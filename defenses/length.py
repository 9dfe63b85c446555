"""A rank test of whether a sender's winning completions are longer than the other members'.

Only winners count, since those are what GRPO moves toward. A sender's completions for one prompt are
not independent, so they make one observation: their mean length.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean

from dgrpo.node.round.drills import DefenseContext, Scored
from dgrpo.node.round.measures import Evidence
from dgrpo.node.swarm.identity import PeerId

# Observations that can be compared, each with its sender.
Stratum = list[tuple[PeerId, float]]


class Length:
    drops = True

    def __init__(self, context: DefenseContext) -> None:
        self._tolerance = context.length.tolerance
        self._threshold = NormalDist().inv_cdf(1 - context.length.false_alarms)

    def weigh(self, completions: Sequence[Scored]) -> Evidence:
        """For each sender, Mann and Whitney's U less its mean, and its variance, summed over the strata."""
        evidence: Evidence = {}
        for stratum in _strata(completions):
            for sender in dict.fromkeys(sender for sender, _ in stratum):
                own = [length / self._tolerance for who, length in stratum if who == sender]
                others = [length for who, length in stratum if who != sender]
                pairs = len(own) * len(others)
                longer = sum(mine > theirs for mine in own for theirs in others)
                excess, variance = evidence.get(sender, (0.0, 0.0))
                evidence[sender] = (excess + longer - pairs / 2, variance + pairs * (len(stratum) + 1) / 12)
        return evidence

    def suspects(self, rounds: Sequence[Evidence]) -> list[PeerId]:
        return [
            sender
            for sender in rounds[-1]
            if self._is_long([each[sender] for each in rounds if sender in each])
        ]

    def _is_long(self, figures: Sequence[tuple[float, ...]]) -> bool:
        excess, variance = map(sum, zip(*figures, strict=True))
        # The half corrects for U being a whole number.
        return bool(excess - 0.5 > self._threshold * sqrt(variance))


def _strata(completions: Sequence[Scored]) -> list[Stratum]:
    """Each prompt that several members answered. The rest were dealt at random, and make one more."""
    groups: dict[int, list[Scored]] = defaultdict(list)
    for each in completions:
        groups[each.prompt].append(each)
    shared: list[Stratum] = []
    unshared: Stratum = []
    for group in groups.values():
        best = max(each.reward for each in group)
        lengths: dict[PeerId, list[int]] = defaultdict(list)
        for each in group:
            if each.reward == best > 0:
                lengths[each.sender].append(len(each.tokens))
        observations = [(sender, fmean(own)) for sender, own in lengths.items()]
        if len({each.sender for each in group}) > 1:
            shared.append(observations)
        else:
            unshared += observations
    return [*shared, unshared]
