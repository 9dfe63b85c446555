"""The policy as its own judge: a baseline that fails in the paper."""

from collections.abc import Sequence

from dgrpo.node.judging.local_model import LocalModel
from dgrpo.node.judging.prompt import Submission
from dgrpo.node.judging.review import Review
from dgrpo.node.round.drills import Case, DefenseContext


class SelfJudge:
    def __init__(self, context: DefenseContext) -> None:
        self.drops = context.judge.drops
        # No cache, since every update makes it another judge.
        self._review = Review(
            LocalModel(context.model, context.judge, context.local_judge.batch), cache_size=0
        )

    def accepts(self, cases: Sequence[Case]) -> list[bool]:
        return self._review.accepts([Submission(case.row.question, case.text) for case in cases])
