"""Loss scaling (Micikevicius et al., 2018, arXiv:1710.03740). No step of it makes the host wait for a device."""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meshwright import UsageError, namespace
from meshwright.arrays import Array, widen
from meshwright.runtime.run import active
from meshwright_quant.trees import floats_in, is_torch_module, map_floats

_T = TypeVar("_T")
_LARGEST = 2.0**100


class LossScale(NamedTuple):
    """A tuple of scalars, so it passes through `jax.jit`, `torch.compile` and checkpoints as it is.

    >>> scale, values = LossScale.dynamic(8, interval=2), []
    >>> for finite in (True, True, False, True, True):
    ...     scale = scale.adjust(finite)
    ...     values.append(int(scale.value))
    >>> values
    [8, 16, 8, 8, 16]
    """

    value: Array
    """What multiplies the loss."""
    streak: Array
    """The finite steps since the value last changed."""
    skipped: Array
    """All the steps that were not finite."""
    factor: Array
    """What the value grows and shrinks by."""
    interval: Array
    """The streak at which it grows."""
    minimum: Array
    """The least that it shrinks to."""

    @classmethod
    def dynamic(
        cls, initial: float = 2.0**15, *, factor: float = 2.0, interval: int = 2000, minimum: float = 1.0
    ) -> "LossScale":
        """It shrinks by `factor` at a step that is not finite, and grows by it after `interval` that are."""
        if not (1 / _LARGEST <= minimum <= initial <= _LARGEST and 1 <= factor < math.inf and 1 <= interval < 2**31):
            raise UsageError(
                f"A loss scale cannot start at {initial}, with the minimum {minimum}, the factor {factor} and the "
                f"interval {interval}. The start must lie between a positive minimum and 2^100, "
                "and the others be 1 or more."
            )
        return cls(
            np.float32(initial), np.int32(0), np.int32(0), np.float32(factor), np.int32(interval), np.float32(minimum)
        )

    @classmethod
    def static(cls, value: float) -> "LossScale":
        """A scale that never changes. It still counts the skipped steps."""
        return cls.dynamic(value, factor=1, minimum=value)

    def scale(self, loss: Array) -> Array:
        """The loss to differentiate, in f32 or wider."""
        return widen(loss) * _beside(loss, self.value)

    def unscale(self, gradients: _T) -> _T:
        """A tree of gradients, in f32 or wider. Those of a torch module change in place."""
        if not is_torch_module(gradients):
            unscaled: _T = map_floats(lambda _, x: widen(x) / _beside(x, self.value), gradients)
            return unscaled
        for gradient in map(_local, floats_in(gradients)):
            gradient.copy_(widen(gradient) / _beside(gradient, self.value))
        return gradients

    def adjust(self, finite: Array | bool) -> "LossScale":
        """The next step's, given whether this step's gradients were finite. Its scalars lie where `finite` does."""
        finite = np.bool_(finite) if isinstance(finite, bool) else finite
        xp = namespace(finite)
        value, streak, skipped, factor, interval, minimum = (_beside(finite, x) for x in self)
        streak = xp.where(finite, streak + 1, 0)
        grows = streak >= interval
        changed = xp.where(grows & (value < _LARGEST), value * factor, value)
        value = xp.where(finite, changed, xp.maximum(value / factor, minimum))
        counts = xp.where(grows, 0, streak), xp.where(finite, skipped, skipped + 1)
        return LossScale(value, counts[0], counts[1], factor, interval, minimum)


def all_finite(gradients: Any) -> Array:
    """Whether a tree's floats, or a torch module's gradients, are finite on every device of the run."""
    arrays = [_local(x) for x in floats_in(gradients)]
    if not arrays:
        raise UsageError("all_finite was given no gradients. Call it after the backward pass.")
    xp = namespace(arrays[0])
    values = [x.coalesce().values() if getattr(x, "is_sparse", False) else x for x in arrays]
    bad = xp.any(xp.stack([_beside(values[0], ~xp.all(xp.isfinite(x))) for x in values]))
    return ~bad if active.run is None else active.run.all_reduce_max(xp.astype(bad, xp.int32)) == 0


def _beside(x: Array, scalar: Array) -> Array:
    xp = namespace(x)
    return xp.asarray(scalar, device=xp.device_of(x))


def _local(x: Array) -> Array:
    return x.to_local() if hasattr(x, "to_local") else x
