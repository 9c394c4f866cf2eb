"""Initializers for the layers' parameters. They draw with NumPy, and so give the same values in both frameworks.

An initializer is any function of a `numpy.random.Generator` and a shape. A linear layer's shape is (out, in).

>>> import numpy as np
>>> round(float(variance_scaling(2.0)(np.random.default_rng(0), (1000, 50)).std()), 2)
0.2
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array

__all__ = ["Initializer", "constant", "lecun_normal", "normal", "ones", "variance_scaling", "zeros"]

Initializer = Callable[[np.random.Generator, tuple[int, ...]], Array]
"""An initializer: a function from a generator and a shape to a parameter's initial values."""

# The standard deviation of a unit normal that is cut at two.
_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))


def constant(value: float) -> Initializer:
    """Constant initializer.

    Args:
        value: The value of every element.
    """
    return lambda generator, shape: np.full(shape, value, np.float32)


def normal(std: float = 0.02) -> Initializer:
    """Normal initializer, with a mean of zero.

    Args:
        std: The standard deviation.
    """
    return lambda generator, shape: std * generator.standard_normal(shape, np.float32)


def variance_scaling(
    scale: float = 1.0,
    mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in",
    distribution: Literal["truncated_normal", "normal", "uniform"] = "truncated_normal",
) -> Initializer:
    """Variance-scaling initializer: values of variance `scale / fan`, with a mean of zero.

    Args:
        scale: The variance times the fan. He initialization has 2.
        mode: Whether the fan is the number of inputs, the number of outputs, or their mean.
        distribution: What to draw from. A truncated normal is cut at two standard deviations, and widened so that it
            keeps the variance.
    """
    if mode not in ("fan_in", "fan_out", "fan_avg") or distribution not in ("truncated_normal", "normal", "uniform"):
        raise UsageError(
            "variance_scaling takes the mode fan_in, fan_out or fan_avg, and the distribution truncated_normal, "
            f"normal or uniform, not {mode!r} and {distribution!r}."
        )

    def draw(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        fans = {"fan_in": shape[-1], "fan_out": shape[0], "fan_avg": (shape[0] + shape[-1]) / 2}
        std = math.sqrt(scale / fans[mode])
        if distribution == "uniform":
            return (2 * generator.random(shape, np.float32) - 1) * (std * math.sqrt(3))
        values = generator.standard_normal(shape, np.float32)
        if distribution == "normal":
            return values * std
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            redrawn = generator.standard_normal(outside.size, np.float32)
            values.flat[outside] = redrawn
            outside = outside[np.abs(redrawn) > 2]
        return values * (std / _TRUNCATED_STD)

    return draw


zeros = constant(0.0)
"""All zeros: the default for biases."""
ones = constant(1.0)
"""All ones: the default for a norm's weight."""
lecun_normal = variance_scaling()
"""LeCun normal, the default for linear layers: a truncated normal of variance 1 / fan_in."""
