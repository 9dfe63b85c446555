"""A baseline that fails: drop the completions whose reward is far from their group's."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from dgrpo.node.round.drills import DefenseContext

STANDARD_DEVIATIONS = 2


class Outlier:
    drops = True

    def __init__(self, context: DefenseContext) -> None:
        """It needs nothing of the context."""

    def keeps(self, rewards: Sequence[float]) -> list[bool]:
        mean, reach = fmean(rewards), STANDARD_DEVIATIONS * pstdev(rewards)
        return [not reach or abs(reward - mean) <= reach for reward in rewards]
