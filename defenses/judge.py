"""A language model reads each completion, and its verdict multiplies the reward."""

from collections.abc import Sequence

from dgrpo.node.judging.prompt import Submission
from dgrpo.node.judging.review import build_review
from dgrpo.node.round.drills import Case, DefenseContext


class Judge:
    def __init__(self, context: DefenseContext) -> None:
        self.drops = context.judge.drops
        self._review = build_review(context.judge, context.local_judge, context.model.network.device)

    def accepts(self, cases: Sequence[Case]) -> list[bool]:
        return self._review.accepts([Submission(case.row.question, case.text) for case in cases])
