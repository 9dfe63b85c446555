"""The specification's float64 functions, for the little that is computed on the host.

Maths libraries differ in their last bits, so these use only addition, multiplication and division.

Noise, rotary angles, advantages, ratios, the KL term and Adam's powers are float64. They may also use square
roots and correctly rounded sums. `probe.noise` is the sum of twelve uniform numbers, and LoRA's first values
come from NumPy's frozen generator.
"""

from collections.abc import Sequence
from math import factorial, pi

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dgrpo.node.policy.exact.formulas import LEAST, MOST

Doubles = NDArray[np.float64]

LN_2, ROOT_HALF = 0.6931471805599453, 0.7071067811865476
# Keeps products of a few such values far from float64's limits.
LARGEST_EXPONENT = 80.0

_EXP = [1 / factorial(power) for power in range(14)]
_ATANH = [2 / (2 * power + 1) for power in range(10)]
_COSINE = [(-1) ** power / factorial(2 * power) for power in range(14)]
_SINE = [(-1) ** power / factorial(2 * power + 1) for power in range(14)]


def exp(x: ArrayLike) -> Doubles:
    near = np.clip(np.asarray(x, np.float64), -LARGEST_EXPONENT, LARGEST_EXPONENT)
    whole = np.rint(near / LN_2)
    return np.asarray(np.ldexp(_series(_EXP, near - whole * LN_2), whole.astype(np.int32)))


def log(x: ArrayLike) -> Doubles:
    """Returns the natural logarithm of positive numbers."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    low = fraction < ROOT_HALF
    fraction = fraction * (1.0 + low)
    ratio = (fraction - 1) / (fraction + 1)
    return np.asarray((exponent - low) * LN_2 + ratio * _series(_ATANH, ratio * ratio))


def cosine_and_sine(turns: Doubles) -> tuple[Doubles, Doubles]:
    """Returns the cosine and the sine of angles that are measured in turns."""
    angle = (turns - np.rint(turns)) * (2 * pi)
    return _series(_COSINE, angle * angle), angle * _series(_SINE, angle * angle)


def power(base: float, exponent: int) -> float:
    """Returns `base ** exponent`, by repeated squaring."""
    result = 1.0
    for bit in f"{exponent:b}":
        result = result * result * (base if bit == "1" else 1.0)
    return result


def ordinary(x: ArrayLike) -> NDArray[np.float32]:
    """Returns the nearest ordinary float32 values."""
    near = np.clip(x, -MOST, MOST).astype(np.float32)
    return np.where(np.abs(near) > LEAST, near, np.float32(0))


def _series(coefficients: Sequence[float], x: Doubles) -> Doubles:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total *= x
        total += coefficient
    return total
