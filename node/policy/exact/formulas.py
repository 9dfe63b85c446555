"""The specification's float32 formulas, element by element.

Each operation is rounded on its own, in the order written. They take torch tensors, and also the values of
`cpu.jit`, which have the same methods.

The only operations are addition, subtraction, multiplication, comparison, rounding to a whole number,
conversion and moving bits. IEEE 754 fixes their results, whereas some devices approximate division, roots
and exponentials. Those are built as follows, and not from tables, which would need gathers:

- A reciprocal or inverse root is a first guess from the operand's bits, and three Newton steps.
- With x = n ln 2 + r and n whole, exp(x) is 2**n times the Taylor polynomial of degree 5 at r.
- A sum along an axis scales its terms by the power of two that takes the largest to 30 bits, truncates them,
  and adds them as integers.
- A softmax adds the exponentials of the distances from the peak, as whole multiples of 2**-30.

Each step ends by making its results ordinary: large ones saturate, and small ones become +0. Weights are
refused unless they are within `MOST`, and no step multiplies more than three ordinary values, so no infinity
or NaN arises. A value that may underflow is next rounded to a whole number, added to an ordinary one or set
to +0, so a device that flushes subnormal numbers gets the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Number = Any

# An ordinary value is +0, or has a magnitude above LEAST and at most MOST.
LEAST, MOST = 2.0**-40, 2.0**40
LEAST_SQUARE = 2.0**-80
# The most terms in one exact sum of a matrix product, and the most positions in one of attention.
BLOCK, POSITIONS = 256, 64
# A block is scaled to this norm, which stays under 4,096 after rounding.
NORM = 4070.0
# POSITIONS values of this size have a norm under 4,096.
LARGEST_VALUE = 511.0
# Numbers from 0 to 1 are added up as whole multiples of 1 / ONE.
ONE = 2.0**30

LOG2_E = 1.4426950408889634
# Taylor's series for 2**x, from the fifth power down.
EXP2_SERIES = (0.0013333558, 0.009618129, 0.05550411, 0.2402265, 0.6931472, 1.0)
RSQRT_GUESS, RECIPROCAL_GUESS = 0x5F375A86, 0x7EF311C7
NEWTON_STEPS = 3

# Adam's epsilon is 1e-8. It stands under the root, which saves a division.
BETAS, EPSILON_SQUARED = (0.9, 0.999), 1e-16
# Its square is the largest ordinary value.
LARGEST_GRADIENT = 2.0**20


class Activation(NamedTuple):
    """The activation function x * sigmoid(x * (linear + cubic * x**2))."""

    linear: Number
    cubic: Number


def bounded(x: Number, least: float = LEAST) -> Number:
    """Returns the nearest ordinary value, or +0 for one that is too small."""
    return x.clamp(-MOST, MOST).hardshrink(least)


def powers(peak: Number, bits: int, least: float) -> tuple[Number, Number]:
    """Returns the power of two that takes `peak` into [2**bits, 2**(bits + 1)), and its reciprocal."""
    exponent = peak.clamp(min=least).view(torch.int32) >> 23
    return ((254 + bits - exponent) << 23).view(torch.float32), ((exponent - bits) << 23).view(torch.float32)


def rsqrt(x: Number) -> Number:
    y, half = (RSQRT_GUESS - (x.view(torch.int32) >> 1)).view(torch.float32), x * 0.5
    for _ in range(NEWTON_STEPS):
        y = y * (1.5 - half * y * y)
    return y


def reciprocal(x: Number) -> Number:
    y = (RECIPROCAL_GUESS - x.view(torch.int32)).view(torch.float32)
    for _ in range(NEWTON_STEPS):
        y = y * (2.0 - x * y)
    return y


def exp(x: Number) -> Number:
    """Returns e**x for x <= 0, as an ordinary value. It is exactly 1 at 0."""
    power = (x * LOG2_E).clamp(-41.0, 0.0)
    whole = power.round()
    fraction = power - whole
    series = fraction * EXP2_SERIES[0] + EXP2_SERIES[1]
    for coefficient in EXP2_SERIES[2:]:
        series = series * fraction + coefficient
    return (series * ((whole.int() + 127) << 23).view(torch.float32)).hardshrink(LEAST)


def coarse_scale(peak: Number) -> Number:
    """Returns the scale at which a block's norm is measured, in whole numbers of at most 2**11."""
    return powers(peak, 10, LEAST)[0]


def coarse_square(x: Number, scale: Number) -> Number:
    whole = (x * scale).round().int()
    return whole * whole


def block_scale(peak: Number, squares: Number) -> tuple[Number, Number]:
    """Returns what to multiply a block by before rounding, and what one of its whole numbers is worth."""
    scale, inverse = powers(peak, 10, LEAST)
    top = (peak * scale).round()
    # The second bound keeps every element under 2**11, where float16 holds it.
    size = squares.float().maximum(top * top * 4.0).clamp(min=2.0**22)
    root = rsqrt(size)
    return root * NORM * scale, size * root * (1 / NORM) * inverse


def value_scale(peak: Number) -> tuple[Number, Number]:
    """Returns the scale and the step, as `block_scale` does, for one position's values in attention."""
    peak = peak.clamp(min=LEAST)
    return reciprocal(peak) * LARGEST_VALUE, peak * (1 / LARGEST_VALUE)


def total_scale(peak: Number) -> tuple[Number, Number]:
    """Returns the scale at which terms are truncated to whole numbers for a sum, and its reciprocal."""
    return powers(peak, 29, LEAST_SQUARE)


def normaliser(whole_sum: Number) -> Number:
    """Returns the reciprocal of a softmax's sum, which is given in multiples of 1 / ONE."""
    return reciprocal((whole_sum.float() * (1 / ONE)).clamp(min=1.0))


def gated(gate: Number, up: Number, activation: Activation) -> Number:
    """Returns the activation of `gate`, times `up`."""
    return bounded(gate * _sigmoid(gate, activation)[0] * up)


def gated_backward(
    gate: Number, up: Number, gradient: Number, activation: Activation
) -> tuple[Number, Number]:
    """Returns the gradients of `gate` and of `up`."""
    sigmoid, slope = _sigmoid(gate, activation)
    return bounded(gradient * up * slope()), bounded(gate * sigmoid * gradient)


def _sigmoid(gate: Number, activation: Activation) -> tuple[Number, Callable[[], Number]]:
    """Returns the activation's sigmoid, and what computes the activation's slope."""
    near = gate.clamp(-32.0, 32.0)
    cubic_part = near * near * activation.cubic
    argument = near * (cubic_part + activation.linear)
    small = exp(0.0 - argument.abs())
    large = reciprocal(small + 1.0)
    sigmoid = (small * large).where(argument < 0.0, large)

    def slope() -> Number:
        # The middle factor is sigmoid * (1 - sigmoid), without the cancellation.
        rising = near * (small * large * large) * (cubic_part * 3.0 + activation.linear)
        return (sigmoid + rising).hardshrink(LEAST)

    return sigmoid, slope


def on_grid(gradient: Number, scale: Number, limit: Number) -> Number:
    """Returns the gradient in whole steps of a grid. `scale` is the number of steps in 1."""
    return (gradient * scale).clamp(-limit, limit).round().int()


def adam(
    weight: Number, first: Number, second: Number, whole: Number, factor: Number, rate: Number, debias: Number
) -> tuple[Number, Number, Number]:
    """Returns the new weight and moments. The gradient is `whole * factor`."""
    gradient = (whole.float() * factor).clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT).hardshrink(LEAST)
    first = bounded(first * BETAS[0] + gradient * (1 - BETAS[0]))
    second = bounded(second * BETAS[1] + gradient * gradient * (1 - BETAS[1]), LEAST_SQUARE)
    return bounded(weight - first * rsqrt(second * debias + EPSILON_SQUARED) * rate), first, second
