"""The specification's kernels in plain torch. They define the bits, and run on any device.

A matrix product has three steps:

1. Each row of both operands is cut into blocks of 256 elements, of which the last may be shorter. Short
   blocks round finely and confine an outlier, and the fused kernels scale them in registers.
2. Each block is scaled and rounded to whole numbers, with an L2 norm under 2**12 and no element over 2**11.
   Its step is what one of those is worth. Its norm is measured as an integer sum, on a coarser rounding.
3. The dot product of two blocks is multiplied by the left one's step and then by the right one's. The blocks'
   terms are added from first to last, and then any bias or residual.

Every partial sum of such a dot product is a whole number under 2**24, which float32 holds, and float16 holds
the operands. So any order, tiling or fused multiply-add gives the same sum. With LoRA, W + BA is computed
once for each set of weights and rounded as one matrix. A frozen layer without an adapter is rounded once.

In attention, a query and a key are one block each. If the layer has biases, their rounding errors are rounded
and kept too, and the score is the sum of three products. Qwen2.5 needs this, because its key biases take up
nearly all of a key's norm. Each position's values are rounded to at most 511, with a step of their own. A
query's softmax terms, times those steps, are rounded in blocks of 64 positions that count from the start of
the text. The blocks' products are added in order and divided by the softmax's sum.

Each token is scaled separately, and masked positions and padding add nothing to any sum or norm. So a cache,
a batch and a packed row give what one plain pass gives.

T runs over tokens, H over heads, D over a head's width, S over a cache's slots and V over the vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dgrpo.node.policy.exact import formulas
from dgrpo.node.policy.exact.formulas import BLOCK, MOST, ONE, POSITIONS, Activation, bounded
from dgrpo.node.policy.exact.layout import Layout

# Long tensors are worked through in pieces of this many elements, which bounds the temporary ones.
PIECE = 2**24


class Rounded(NamedTuple):
    """Matrices whose rows are whole numbers, in blocks that each have a step.

    Each kernel set stores them in an order of its own.
    """

    whole: Tensor
    steps: Tensor
    shape: torch.Size
    block: int


class LayerCache(NamedTuple):
    """Rounded keys, [S, H, blocks x D] and [S, H, blocks], and rounded values, [S, H, D] and [S, H]."""

    keys: Tensor
    key_steps: Tensor
    values: Tensor
    value_steps: Tensor


def total(x: Tensor, axis: int = -1) -> Tensor:
    """Returns the sum along an axis, which it keeps. It adds whole numbers, so in any order."""
    scale, inverse = formulas.total_scale(x.abs().amax(axis, keepdim=True))
    summed: Tensor = (x * scale).int().sum(axis, keepdim=True).float() * inverse
    return summed


def exponentials(scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a softmax's terms, and the reciprocal of each row's sum."""
    peak = scores.where(visible, -MOST).amax(-1, keepdim=True)
    terms = formulas.exp(scores - peak).where(visible, 0.0)
    return terms, formulas.normaliser((terms * ONE).int().sum(-1, keepdim=True))


def softmax(scores: Tensor, visible: Tensor) -> Tensor:
    terms, normaliser = exponentials(scores, visible)
    probs: Tensor = bounded(terms * normaliser)
    return probs


def softmax_gradient(probs: Tensor, gradient: Tensor) -> Tensor:
    of_scores: Tensor = bounded(probs * (gradient - total(probs * gradient)))
    return of_scores


def visible_keys(ends: Tensor, width: int, window: int) -> Tensor:
    """Returns which of `width` positions each query sees: the last `window` before its end."""
    positions = torch.arange(width, device=ends.device)
    return (positions < ends[..., None]) & (positions >= ends[..., None] - window)


class Kernels:
    """The plain kernel set. Fused sets override its methods, and must give the same bits."""

    name = "plain"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # It holds every rounded element exactly, and on a CPU converting it would cost more than it saves.
        self.whole_type = torch.float32 if device.type == "cpu" else torch.float16
        # The scores that one step of attention may hold.
        self.scores_at_once = 2**20 if device.type == "cpu" else 2**24

    def round(self, x: Tensor, block: int = BLOCK) -> Rounded:
        """Rounds the rows of a matrix, or of a stack of them."""
        whole, steps = _round_blocks(x, block)
        return Rounded(
            whole.flatten(-2)[..., : x.shape[-1]].to(self.whole_type), steps[..., 0], x.shape, block
        )

    def remainder(self, x: Tensor) -> Tensor:
        """Returns what rounding each row as one block leaves out."""
        whole, steps = _round_blocks(x, x.shape[-1])
        left: Tensor = bounded(x - (whole * steps)[..., 0, :])
        return left

    def product(self, a: Rounded, b: Rounded, onto: Tensor | None = None, *, reuse: bool = False) -> Tensor:
        """Returns a @ b.T + onto. `onto` is a matrix or one row, and with `reuse` may be overwritten."""
        summed = None
        for at, start in enumerate(range(0, a.shape[-1], a.block)):
            left, right = (each.whole[..., start : start + a.block].float() for each in (a, b))
            term = (left @ right.mT).mul_(a.steps[..., :, None, at]).mul_(b.steps[..., None, :, at])
            summed = term if summed is None else summed.add_(term)
        assert summed is not None
        result: Tensor = bounded(summed if onto is None else summed.add_(onto))
        return result

    def merge(self, weight: Tensor, up: Rounded, down: Rounded, out: Tensor) -> None:
        """Writes up @ down.T + weight. The weight may be in bfloat16."""
        out.copy_(self.product(up, down, weight.float()))

    def column_total(self, x: Tensor) -> Tensor:
        summed: Tensor = bounded(total(x, 0)[0])
        return summed

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Returns the RMS norm of each row."""
        normed: Tensor = bounded(x * _inverse_rms(x, epsilon) * weight)
        return normed

    def norm_backward(
        self, x: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, onto: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient of x plus `onto`, and each row's part in the gradient of the weight."""
        inverse = _inverse_rms(x, epsilon)
        normed, weighted = bounded(x * inverse), bounded(gradient * weight)
        along = bounded(total(weighted * normed) * (1 / x.shape[-1]))
        own = (weighted - normed * along) * inverse
        return bounded(own if onto is None else own + onto), gradient * normed

    def rotate(self, x_THD: Tensor, cosines: Tensor, sines: Tensor, scale: float) -> Tensor:
        """Turns the first elements of each head by its token's angles, [T, pairs], and scales all."""
        pairs, cosines, sines = cosines.shape[1], cosines[:, None], sines[:, None]
        first, second, rest = x_THD[..., :pairs], x_THD[..., pairs : 2 * pairs], x_THD[..., 2 * pairs :]
        turned = [first * cosines - second * sines, second * cosines + first * sines, rest]
        scaled: Tensor = bounded(torch.cat(turned, -1) * scale)
        return scaled

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        """Returns the gated activation. Each row of `both` holds the gate's half, and then the other."""
        gate, up = both.chunk(2, -1)
        gated: Tensor = formulas.gated(gate, up, activation)
        return gated

    def gate_backward(self, both: Tensor, gradient: Tensor, activation: Activation) -> Tensor:
        gate, up = both.chunk(2, -1)
        return torch.cat(formulas.gated_backward(gate, up, gradient, activation), -1)

    def cache(self, slots: int, heads: int, width: int, blocks: int) -> LayerCache:
        """Returns an empty cache, for keys of that many blocks."""
        return LayerCache(
            torch.empty((slots, heads, blocks * width), dtype=self.whole_type, device=self.device),
            torch.empty((slots, heads, blocks), device=self.device),
            torch.empty((slots, heads, width), dtype=self.whole_type, device=self.device),
            torch.empty((slots, heads), device=self.device),
        )

    def store(self, cache: LayerCache, layout: Layout, keys: Tensor, values_THD: Tensor) -> None:
        """Rounds the tokens' keys and values into their slots."""
        whole, steps = _round_blocks(keys, values_THD.shape[-1])
        scale, value_steps = formulas.value_scale(values_THD.abs().amax(-1, keepdim=True))
        rounded = whole.flatten(-2), steps[..., 0], (values_THD * scale).round(), value_steps[..., 0]
        for held, new in zip(cache, rounded, strict=True):
            held.index_copy_(0, layout.slots, new.to(held.dtype))

    def attend(self, queries: Tensor, cache: LayerCache, layout: Layout, window: int) -> Tensor:
        """Returns each query's mix of the values on its path, [T, query heads, D]."""
        _, heads, width = cache.values.shape
        group, mixed = queries.shape[1] // heads, []
        by_head = queries.reshape(len(queries), heads, -1).transpose(0, 1)
        # Gathered keys take memory too, which counts where each tile is one token.
        for batch in layout.batches(self.scores_at_once // (heads * max(group, 4))):
            # Padding reads any real token or slot, and is masked.
            own = by_head[:, batch.tokens_BL.clamp(min=0)].unflatten(-1, (group, -1)).flatten(2, 3)
            slots_BN = batch.slots_BN.where(batch.slots_BN >= 0, batch.slots_BN[:, :1])
            keys, key_steps, values, value_steps = (each[slots_BN].movedim(2, 0) for each in cache)
            scores = self.product(self.round(own, width), Rounded(keys, key_steps, keys.shape, width))
            ends = batch.ends_BL[:, :, None].expand(-1, -1, group).flatten(1)
            terms, normaliser = exponentials(scores, visible_keys(ends, scores.shape[-1], window))
            weights, steps = _round_blocks(terms * value_steps[:, :, None], POSITIONS)
            summed = torch.zeros((*scores.shape[:-1], width), device=self.device)
            for at, some in enumerate(values.float().split(POSITIONS, 2)):
                summed += (weights[..., at, : some.shape[2]] @ some).mul_(steps[..., at, :])
            mixed.append(bounded(summed * normaliser).view(heads, -1, group * width)[:, batch.places])
        return torch.cat(mixed, 1).transpose(0, 1).reshape(len(queries), -1, width)

    def softmax_backward(
        self, scores: Tensor, gradient: Tensor, ends: Tensor, window: int
    ) -> tuple[Tensor, Tensor]:
        """Returns attention's weights and the scores' gradient. It may overwrite both inputs."""
        probs = softmax(scores, visible_keys(ends, scores.shape[-1], window))
        return probs, softmax_gradient(probs, gradient)

    def logit_sums(self, logits_TV: Tensor, inverse_temperature: float) -> tuple[Tensor, Tensor]:
        """Returns each row's peak, and [T, 3]: the sums of e, e * e and -e * log e, in multiples of 1 / ONE.

        e is the exponential of a logit's distance from the peak, times `inverse_temperature`.
        """
        peaks_T1 = logits_TV.amax(-1, keepdim=True)
        gaps_TV = (logits_TV - peaks_T1) * inverse_temperature
        terms_TV = formulas.exp(gaps_TV)
        sums = [(terms_TV * each * ONE).int().sum(-1) for each in (1.0, terms_TV, gaps_TV.abs())]
        return peaks_T1[:, 0], torch.stack(sums, 1)

    def logit_gradient(
        self, logits_TV: Tensor, inverse_temperature: float, peaks_T: Tensor, factors_T: Tensor
    ) -> Tensor:
        """Returns e times each row's factor. It may overwrite the logits."""
        scaled: Tensor = bounded(
            formulas.exp((logits_TV - peaks_T[:, None]) * inverse_temperature) * factors_T[:, None]
        )
        return scaled

    def accumulate(self, sums: Tensor, gradient: Tensor, scale: float, limit: float) -> None:
        """Rounds the gradient to a grid, and adds it to the sums in place."""
        sums += formulas.on_grid(gradient, scale, limit)

    def sizes(self, sums: Tensor) -> Tensor:
        """Returns the largest magnitude, the sum of magnitudes, and sums of h * h, h * l and l * l.

        h and l are a magnitude's upper and lower 16 bits, so the last three give the exact sum of squares.
        """
        found = []
        for piece in sums.view(-1).split(PIECE):
            size = piece.abs().long()
            high, low = size >> 16, size & 0xFFFF
            totals = (each.sum() for each in (size, high * high, high * low, low * low))
            found.append(torch.stack([size.amax(), *totals]))
        return merged_sizes(torch.stack(found))

    def adam(
        self,
        weight: Tensor,
        first: Tensor,
        second: Tensor,
        sums: Tensor,
        factor: float,
        rate: float,
        debias: float,
    ) -> None:
        """Takes a step in place, and empties the sums."""
        for pieces in zip(
            *(each.view(-1).split(PIECE) for each in (weight, first, second, sums)), strict=True
        ):
            stepped = formulas.adam(pieces[0], pieces[1], pieces[2], pieces[3], factor, rate, debias)
            for piece, new in zip(pieces, stepped, strict=False):
                piece.copy_(new)
        sums.zero_()


def merged_sizes(sizes_P5: Tensor) -> Tensor:
    """Returns a tensor's sizes from those of its pieces."""
    return torch.cat([sizes_P5[:, :1].amax(0), sizes_P5[:, 1:].sum(0)])


def _round_blocks(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns whole numbers, [..., blocks, block], and their steps, [..., blocks, 1]."""
    block = min(block, x.shape[-1])
    # Zeros at the end change nothing.
    blocks = (pad(x, (0, -x.shape[-1] % block)) if x.shape[-1] % block else x).unflatten(-1, (-1, block))
    peak = blocks.abs().amax(-1, keepdim=True)
    squares = formulas.coarse_square(blocks, formulas.coarse_scale(peak))
    scale, steps = formulas.block_scale(peak, squares.sum(-1, keepdim=True, dtype=torch.int32))
    return (blocks * scale).round_(), steps


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    inverse: Tensor = formulas.rsqrt(total(x * x) * (1 / x.shape[-1]) + epsilon)
    return inverse
