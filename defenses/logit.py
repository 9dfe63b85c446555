"""Every token must be one that this member's own model could have sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dgrpo.node.errors import InputError
from dgrpo.node.policy.choice import NEAR_TIE, candidate_edge
from dgrpo.node.policy.packing import Episode
from dgrpo.node.policy.prefills import scoring_readouts
from dgrpo.node.round.drills import Case, DefenseContext


class Logit:
    drops = True

    def __init__(self, context: DefenseContext) -> None:
        if context.heterogeneous:
            raise InputError(
                "the logit defense needs a homogeneous swarm: it asks whether this model could have "
                "sampled each token, and another model's honest text would fail that"
            )
        if not context.sampling.top_k and context.sampling.top_p == 1:
            raise InputError(
                "the logit defense needs sampling.top_k or top_p; with neither, any token passes"
            )
        self._model = context.model
        self._sampling = context.sampling
        # Rounding can move an honest token just across the edge.
        self._tolerance = NEAR_TIE + context.slack

    def accepts(self, cases: Sequence[Case]) -> list[bool]:
        return [token is None for token in self._failing_tokens(cases)]

    def failing_token(self, case: Case) -> int | None:
        return self._failing_tokens([case])[0]

    @torch.inference_mode()
    def _failing_tokens(self, cases: Sequence[Case]) -> list[int | None]:
        episodes = list(dict.fromkeys(Episode(case.prompt, case.tokens) for case in cases))
        failing = {}
        for order, readout in scoring_readouts(self._model, episodes):
            targets_T = self._model.tensor([token for index in order for token in episodes[index].completion])
            inside_T = torch.cat(
                [self._inside(logits_TV, targets_T[chunk]) for chunk, logits_TV in readout.chunks()]
            )
            lengths = [len(episodes[index].completion) for index in order]
            for index, inside in zip(order, inside_T.split(lengths), strict=True):
                failing[episodes[index]] = None if inside.all() else inside.tolist().index(False)
        return [failing[Episode(case.prompt, case.tokens)] for case in cases]

    def _inside(self, logits_TV: Tensor, targets_T: Tensor) -> Tensor:
        scaled_TV = logits_TV.float() / self._sampling.temperature
        edge_T = candidate_edge(scaled_TV, self._sampling, self._tolerance)[:, 0]
        return scaled_TV.gather(1, targets_T[:, None])[:, 0] >= edge_T - self._tolerance
