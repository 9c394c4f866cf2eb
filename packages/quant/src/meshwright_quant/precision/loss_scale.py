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
    """A loss scale for f16 training, as `torch.amp.GradScaler` has, in either framework.

    Make one with `dynamic` or `static`. It is a tuple of scalars, so it passes through `jax.jit`, `torch.compile` and
    checkpoints as it is.

    >>> scale = LossScale.dynamic(8, interval=2)
    >>> values = []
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
        """A dynamic loss scale, which shrinks at a step that is not finite, and grows after many that are.

        Args:
            initial: The first value, at most 2^100.
            factor: What the value is divided and multiplied by.
            interval: The finite steps in a row after which it grows.
            minimum: The least that it shrinks to.
        """
        starts_in_range = 1 / _LARGEST <= minimum <= initial <= _LARGEST
        if not (starts_in_range and 1 <= factor < math.inf and 1 <= interval < 2**31):
            raise UsageError(
                f"A loss scale cannot start at {initial}, with the minimum {minimum}, the factor {factor} and the "
                f"interval {interval}. The start must lie between a positive minimum and 2^100, "
                "and the others be 1 or more."
            )
        return cls(
            value=np.float32(initial),
            streak=np.int32(0),
            skipped=np.int32(0),
            factor=np.float32(factor),
            interval=np.int32(interval),
            minimum=np.float32(minimum),
        )

    @classmethod
    def static(cls, value: float) -> "LossScale":
        """A static loss scale, which never changes. It still counts the skipped steps.

        Args:
            value: What multiplies the loss.
        """
        return cls.dynamic(value, factor=1, minimum=value)

    def scale(self, loss: Array) -> Array:
        """Scale the loss. The result, in f32 or wider, is what to differentiate.

        Args:
            loss: An array of any framework.
        """
        return widen(loss) * _on_device_of(loss, self.value)

    def unscale(self, gradients: _T) -> _T:
        """Divide the gradients by the scale.

        Args:
            gradients: A tree of gradients, or a torch module.

        Returns:
            A tree in f32 or wider, or the module, whose gradients have changed in place.
        """
        if not is_torch_module(gradients):
            unscaled: _T = map_floats(lambda _, x: widen(x) / _on_device_of(x, self.value), gradients)
            return unscaled
        for gradient in map(_local_shard, floats_in(gradients)):
            gradient.copy_(widen(gradient) / _on_device_of(gradient, self.value))
        return gradients

    def adjust(self, finite: Array | bool) -> "LossScale":
        """The loss scale for the next step.

        Args:
            finite: Whether this step's gradients were finite, as `all_finite` says. The result's scalars lie on its
                device.
        """
        finite = np.bool_(finite) if isinstance(finite, bool) else finite
        xp = namespace(finite)
        value, streak, skipped, factor, interval, minimum = (_on_device_of(finite, scalar) for scalar in self)
        streak = xp.where(finite, streak + 1, 0)
        grows = streak >= interval
        if_finite = xp.where(grows & (value < _LARGEST), value * factor, value)
        if_not_finite = xp.maximum(value / factor, minimum)
        value = xp.where(finite, if_finite, if_not_finite)
        streak = xp.where(grows, 0, streak)
        skipped = xp.where(finite, skipped, skipped + 1)
        return LossScale(value, streak, skipped, factor, interval, minimum)


def all_finite(gradients: Any) -> Array:
    """Check for overflow: whether the gradients are free of NaN and infinity, on every device of the run.

    Args:
        gradients: A tree of arrays, of which the floating ones count, or a torch module, whose gradients do.

    Returns:
        A boolean scalar, which stays on the device.

    >>> bool(all_finite({"weight": np.ones(3), "bias": np.array([0.0, np.inf])}))
    False
    """
    arrays = [_local_shard(x) for x in floats_in(gradients)]
    if not arrays:
        raise UsageError("all_finite was given no gradients. Call it after the backward pass.")
    xp = namespace(arrays[0])
    arrays = [x.coalesce().values() if getattr(x, "is_sparse", False) else x for x in arrays]
    overflows = [_on_device_of(arrays[0], ~xp.all(xp.isfinite(x))) for x in arrays]
    any_overflow = xp.any(xp.stack(overflows))
    if active.run is None:
        return ~any_overflow
    return active.run.all_reduce_max(xp.astype(any_overflow, xp.int32)) == 0


def _on_device_of(x: Array, scalar: Array) -> Array:
    xp = namespace(x)
    return xp.asarray(scalar, device=xp.device_of(x))


def _local_shard(x: Array) -> Array:
    return x.to_local() if hasattr(x, "to_local") else x
