"""Adam on a gradient that is summed in whole numbers, so that units may be added in any order.

A micro-batch's gradient is rounded to each tensor's grid, a power of two, and added to an int32 sum. An
embedding's rows are rounded token by token. Clipping takes the norm from the exact sum of the integers'
squares. Adam is torch's, but with epsilon squared under the root. Its first moment is ordinary, and its
second becomes 0 at 2**-80. The constants below choose the next grids, which are part of its state.
"""

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dgrpo.node.policy.exact import doubles
from dgrpo.node.policy.exact.formulas import BETAS, on_grid
from dgrpo.node.policy.exact.layout import Indices
from dgrpo.node.policy.exact.plain import Kernels
from dgrpo.node.policy.exact.weights import Weight
from dgrpo.node.policy.training.learner import MOMENTS

# Each of these is a power of two, given by its exponent.
# A term of this size saturates on the first grid.
FIRST_CEILING = 6
# The next grid has this many steps in the last sum's mean magnitude, and this much room above its largest.
RESOLUTION, HEADROOM = 7, 4
# A grid is refined by at most this much a step, so that one weak gradient does not make the next saturate.
LARGEST_REFINEMENT = 3
# A sum of zeros may only have been rounded away, so its grid is refined, to this far under the first.
# A gradient that is lost even there is far under Adam's epsilon.
SEARCH = 9
FINEST, COARSEST = -40, 0
LEAST_FACTOR = 2.0**-100


class ExactAdam:
    """Sums each tensor's gradient in whole steps of its grid, a power of two, and steps on the sums."""

    def __init__(
        self, kernels: Kernels, parameters: Mapping[str, Tensor], lr: float, max_norm: float, slots: int
    ) -> None:
        self._kernels, self._parameters, self.lr, self.max_norm = kernels, parameters, lr, max_norm
        self._names = {id(each): name for name, each in parameters.items()}
        self._moments: dict[str, list[Tensor]] = {}
        self.resize(slots)

    def resize(self, slots: int) -> None:
        """Makes room in the sums for a batch of this many slots."""
        # A micro-batch has a slot or more, and adds at most two terms to a weight, so no sum reaches 2**31.
        self._limit_bits = 30 - slots.bit_length()
        self._first_grid = FIRST_CEILING - self._limit_bits
        # Before the first step no checkpoint holds the grids, so they follow from the size alone.
        if not self._moments:
            self.restore({})

    def add(self, weight: Weight, gradient: Tensor) -> None:
        name = self._names[id(weight.parameter)]
        self._kernels.accumulate(weight.part(self.sums(name)), gradient, *self._scale_and_limit(name))

    def add_rows(self, weight: Weight, rows_T: Indices, gradient_TD: Tensor) -> None:
        name = self._names[id(weight.parameter)]
        scale, limit = self._scale_and_limit(name)
        distinct, counts = np.unique(rows_T, return_counts=True)
        order, ends, rows = (
            torch.from_numpy(each).to(gradient_TD.device)
            for each in (np.argsort(rows_T), counts.cumsum() - 1, distinct)
        )
        # Running sums, since not every device can add whole numbers into one row at once.
        running = on_grid(gradient_TD.index_select(0, order), scale, limit).cumsum(0).index_select(0, ends)
        totals = torch.cat([running[:1], running[1:] - running[:-1]]).clamp(-int(limit), int(limit)).int()
        sums = self.sums(name)
        sums.index_copy_(0, rows, sums.index_select(0, rows) + totals)

    def sums(self, name: str) -> Tensor:
        """Returns a tensor's gradient so far, in steps of its grid."""
        if name not in self._sums:
            self._sums[name] = torch.zeros_like(self._parameters[name], dtype=torch.int32)
        return self._sums[name]

    def grid(self, name: str) -> float:
        """Returns what one whole number in a tensor's sums is worth."""
        return math.ldexp(1, self._grids[name])

    def grid_bytes(self) -> bytes:
        return bytes(-self._grids[name] for name in sorted(self._grids))

    def fork(self) -> "ExactAdam":
        """Returns a copy with empty sums of its own, on the present grids. It must not step."""
        forked = copy.copy(self)
        forked._grids = dict(self._grids)
        forked.discard()
        return forked

    def discard(self) -> None:
        """Drops the sums without taking a step."""
        self._sums: dict[str, Tensor] = {}

    def step(self, divisor: float) -> float:
        """Steps on the sums over `divisor`, and empties them. Returns the norm before clipping."""
        names = list(self._parameters)
        sizes = torch.stack([self._kernels.sizes(self.sums(name)) for name in names]).tolist()
        squares = (
            math.ldexp((high << 32) + (mixed << 17) + low, 2 * self._grids[name])
            for name, (_, _, high, mixed, low) in zip(names, sizes, strict=True)
        )
        norm = math.sqrt(math.fsum(squares)) / divisor
        clipping = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm else 1.0
        self._steps += 1
        first_bias, second_bias = (1 - doubles.power(each, self._steps) for each in BETAS)
        rate, debias = doubles.ordinary([self.lr / first_bias, 1 / second_bias]).tolist()
        for name, (peak, summed, *_) in zip(names, sizes, strict=True):
            weight = self._parameters[name].detach()
            if name not in self._moments:
                self._moments[name] = [torch.zeros_like(weight) for _ in MOMENTS]
            factor = float(np.float32(max(self.grid(name) / divisor * clipping, LEAST_FACTOR)))
            first, second = self._moments[name]
            self._kernels.adam(weight, first, second, self.sums(name), factor, rate, debias)
            self._grids[name] = self._next_grid(self._grids[name], peak, summed / weight.numel())
        return norm

    def state(self) -> dict[str, Tensor]:
        """Returns the state for a checkpoint, with each grid as its exponent. It is empty before any step."""
        state: dict[str, Tensor] = {}
        for name, moments in self._moments.items():
            counts = {"step": self._steps, "grid": self._grids[name]}
            state |= {f"{part}/{name}": torch.tensor(float(each)) for part, each in counts.items()}
            state |= {f"{part}/{name}": each for part, each in zip(MOMENTS, moments, strict=True)}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.discard()
        self._steps = 0
        self._grids = dict.fromkeys(self._parameters, self._first_grid)
        self._moments = {}
        for name, weight in self._parameters.items():
            if f"step/{name}" in state:
                self._steps = max(0, int(state[f"step/{name}"]))
                self._grids[name] = min(max(int(state[f"grid/{name}"]), FINEST), COARSEST)
                self._moments[name] = [
                    torch.empty_like(weight).copy_(state[f"{part}/{name}"]) for part in MOMENTS
                ]

    def _scale_and_limit(self, name: str) -> tuple[float, float]:
        return 1 / self.grid(name), float(1 << self._limit_bits)

    def _next_grid(self, grid: int, peak: int, mean: float) -> int:
        """Returns the next grid's exponent, from the largest and the mean magnitude of the last sums."""
        if not peak:
            return min(grid, max(grid - LARGEST_REFINEMENT, self._first_grid - SEARCH))
        by_mean, by_peak = (
            math.frexp(mean)[1] - 1 - RESOLUTION,
            peak.bit_length() + HEADROOM - self._limit_bits,
        )
        return min(max(grid + max(by_mean, by_peak, -LARGEST_REFINEMENT), FINEST), COARSEST)
