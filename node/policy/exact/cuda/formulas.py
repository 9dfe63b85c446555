"""The specification's formulas again, since Triton compiles only its own functions. See `exact.formulas`."""

import triton
import triton.language as tl
from triton.language import tensor

from dgrpo.node.policy.exact import formulas as plain

LEAST, MOST, LEAST_SQUARE = map(tl.constexpr, (plain.LEAST, plain.MOST, plain.LEAST_SQUARE))
NORM, LARGEST_VALUE, ONE, LOG2_E = map(
    tl.constexpr, (plain.NORM, plain.LARGEST_VALUE, plain.ONE, plain.LOG2_E)
)
RSQRT_GUESS, RECIPROCAL_GUESS = map(tl.constexpr, (plain.RSQRT_GUESS, plain.RECIPROCAL_GUESS))
NEWTON_STEPS, LARGEST_GRADIENT = map(tl.constexpr, (plain.NEWTON_STEPS, plain.LARGEST_GRADIENT))
FIFTH, FOURTH, THIRD, SECOND, FIRST, ZEROTH = map(tl.constexpr, plain.EXP2_SERIES)
BETA_1, BETA_2, EPSILON_SQUARED = map(tl.constexpr, (*plain.BETAS, plain.EPSILON_SQUARED))


@triton.jit
def clamp(x: tensor, low: tensor, high: tensor) -> tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def shrink(x: tensor, least: tensor) -> tensor:
    return tl.where(tl.abs(x) > least, x, 0.0)


@triton.jit
def bounded(x: tensor) -> tensor:
    return shrink(clamp(x, -MOST, MOST), LEAST)


@triton.jit
def nearest(x: tensor) -> tensor:
    """Rounds a magnitude under 2**22, half to even: the sum has no room for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def bits_of(x: tensor) -> tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def powers(peak: tensor, bits: tl.constexpr, least: tl.constexpr) -> tuple[tensor, tensor]:
    exponent = bits_of(tl.maximum(peak, least)) >> 23
    return from_bits((-exponent + (254 + bits)) << 23), from_bits((exponent - bits) << 23)


@triton.jit
def rsqrt(x: tensor) -> tensor:
    y, half = from_bits(-(bits_of(x) >> 1) + RSQRT_GUESS), x * 0.5
    for _ in tl.static_range(NEWTON_STEPS):
        y = y * (1.5 - half * y * y)
    return y


@triton.jit
def reciprocal(x: tensor) -> tensor:
    y = from_bits(-bits_of(x) + RECIPROCAL_GUESS)
    for _ in tl.static_range(NEWTON_STEPS):
        y = y * (2.0 - x * y)
    return y


@triton.jit
def exp(x: tensor) -> tensor:
    power = clamp(x * LOG2_E, -41.0, 0.0)
    whole = nearest(power)
    part = power - whole
    series = ((((part * FIFTH + FOURTH) * part + THIRD) * part + SECOND) * part + FIRST) * part + ZEROTH
    return shrink(series * from_bits((whole.to(tl.int32) + 127) << 23), LEAST)


@triton.jit
def truncated(x: tensor) -> tensor:
    return x.to(tl.int32).to(tl.int64)


@triton.jit
def round_rows(x: tensor) -> tuple[tensor, tensor]:
    """Rounds each row as one block, and returns its whole numbers and their step."""
    peak = tl.max(tl.abs(x), 1)
    scale, inverse = powers(peak, 10, LEAST)
    coarse, top = nearest(x * scale[:, None]).to(tl.int32), nearest(peak * scale)
    size = tl.maximum(tl.maximum(tl.sum(coarse * coarse, 1).to(tl.float32), top * top * 4.0), 4194304.0)
    root = rsqrt(size)
    return nearest(x * (root * NORM * scale)[:, None]), size * root * (1 / NORM) * inverse


@triton.jit
def round_values(x: tensor) -> tuple[tensor, tensor]:
    peak = tl.maximum(tl.max(tl.abs(x), 1), LEAST)
    return nearest(x * (reciprocal(peak) * LARGEST_VALUE)[:, None]), peak * (1 / LARGEST_VALUE)


@triton.jit
def total_scale(peak: tensor) -> tuple[tensor, tensor]:
    return powers(peak, 29, LEAST_SQUARE)


@triton.jit
def row_totals(x: tensor) -> tensor:
    scale, inverse = total_scale(tl.max(tl.abs(x), 1))
    return (tl.sum(truncated(x * scale[:, None]), 1).to(tl.float32) * inverse)[:, None]


@triton.jit
def normaliser(whole_sum: tensor) -> tensor:
    return reciprocal(tl.maximum(whole_sum.to(tl.float32) * (1 / ONE), 1.0))


@triton.jit
def sigmoid_of(gate: tensor, linear: tensor, cubic: tensor) -> tuple[tensor, tensor]:
    """Returns the activation's sigmoid, and its slope."""
    near = clamp(gate, -32.0, 32.0)
    cubic_part = near * near * cubic
    argument = near * (cubic_part + linear)
    small = exp(0.0 - tl.abs(argument))
    large = reciprocal(small + 1.0)
    sigmoid = tl.where(argument < 0.0, small * large, large)
    return sigmoid, shrink(sigmoid + near * (small * large * large) * (cubic_part * 3.0 + linear), LEAST)


@triton.jit
def on_grid(gradient: tensor, scale: tensor, limit: tensor) -> tensor:
    size = tl.minimum(tl.abs(gradient * scale), limit)
    # From 2**23 on, every float32 is a whole number.
    whole = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size).to(tl.int32)
    return tl.where(gradient < 0.0, -whole, whole)


@triton.jit
def adam(
    weight: tensor, first: tensor, second: tensor, whole: tensor, factor: tensor, rate: tensor, debias: tensor
) -> tuple[tensor, tensor, tensor]:
    gradient = shrink(clamp(whole.to(tl.float32) * factor, -LARGEST_GRADIENT, LARGEST_GRADIENT), LEAST)
    first = bounded(first * BETA_1 + gradient * (1 - BETA_1))
    second = shrink(clamp(second * BETA_2 + gradient * gradient * (1 - BETA_2), -MOST, MOST), LEAST_SQUARE)
    return bounded(weight - first * rsqrt(second * debias + EPSILON_SQUARED) * rate), first, second
