"""Every token must be the one that the seeded sampler gives for its slot, the stop token included."""

from collections.abc import Sequence

from dgrpo.node.errors import InputError
from dgrpo.node.policy.rereading import Claim, deviations
from dgrpo.node.round.drills import Case, DefenseContext, Flaw

# A margin is beyond doubt when it is over this many slacks, plus what replicas may have drifted.
DOUBTFUL_SLACKS = 4
DOUBTFUL_DRIFT = 0.05


class Seed:
    def __init__(self, context: DefenseContext) -> None:
        if context.heterogeneous:
            raise InputError(
                "the seed defense needs a homogeneous swarm: only the same model samples the same tokens "
                "from a seed; try the length and judge defenses"
            )
        self._model = context.model
        self._sampling = context.sampling
        self._slack = context.slack

    def flaw(self, cases: Sequence[Case], *, beyond_doubt: bool = False) -> Flaw | None:
        slack = DOUBTFUL_SLACKS * self._slack + DOUBTFUL_DRIFT if beyond_doubt else self._slack
        claims = [Claim(case.prompt, case.tokens, case.seed) for case in cases]
        for found in deviations(self._model, claims, self._sampling, slack):
            if found.exceeds(slack):
                return Flaw(
                    found.claim,
                    found.step,
                    f"its margin is {found.margin:.3g}, and the slack {self._slack:g}",
                )
        return None
