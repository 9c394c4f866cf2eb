"""Fake quantization: linear layers that keep their dense weight, and round the operands of their matmuls.

A `Scheme` says how, once for both frameworks. Each backend gives it a gradient, and the hardware's matmuls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from meshwright.arrays import Array, namespace, widen
from meshwright.linear import LinearLayout
from meshwright.modules.keys import Key
from meshwright.runtime.run import active
from meshwright_quant.formats.arithmetic import in_blocks

# The names of a layer's state under delayed scaling. Each has a row for the input, the weight and the gradient.
SCALE = "fp8_scale"
HISTORY = "fp8_amax_history"
AMAX = "fp8_amax"
#: The codes that share a scale in MXFP8.
MX_BLOCK = 32

#: What a forward pass saves for its backward pass.
Saved = tuple[Array | None, ...]


@dataclass(frozen=True)
class Rounded:
    """A matrix as `codes * scales`. The scales are (), or (rows, 1), or with `blocks` one for 32 codes of a row."""

    codes: Array
    scales: Array
    blocks: bool = False

    def dense(self) -> Array:
        xp = namespace(self.codes)
        values = xp.astype(self.codes, xp.float32)
        if not self.blocks:
            return values * self.scales
        return xp.reshape(in_blocks(values, MX_BLOCK) * self.scales[..., None], values.shape)


@dataclass(frozen=True)
class LayerContext:
    """What a backend tells a scheme about one call of a layer.

    Attributes:
        rounded_matmul: `rounded_matmul(a, b, emulate)` gives a @ b.T in f32, for rounded matrices.
        dense_matmul: `dense_matmul(a, b)` gives a @ b.T for plain ones.
        tp_splits_in: Whether this device has only a shard of the layer's inputs.
        tp_splits_out: Whether it has only a shard of the outputs.
        gradient_factor: Gradients arrive that many times too large.
    """

    rounded_matmul: Callable[[Rounded, Rounded, bool], Array]
    dense_matmul: Callable[[Array, Array], Array]
    tp_splits_in: bool
    tp_splits_out: bool
    gradient_factor: int = 1


class Scheme(ABC):
    """How a linear layer rounds, forward and backward.

    `x` is (tokens, in) and `weight` is (out, in), both in the compute dtype.
    """

    #: Whether it scales by the layer's `SCALE`, and records amaxes in its `AMAX`.
    has_delayed_state: ClassVar[bool] = False

    def current(self) -> "Scheme | None":
        """The scheme that serves now in a layer that was given this one. None stands for its plain matmul."""
        return self

    @abstractmethod
    def forward(
        self, context: LayerContext, x: Array, weight: Array, scale: Array | None
    ) -> tuple[Array, Saved, Array | None]:
        """The output, what the backward pass needs, and under delayed scaling the amax of `x` and of the weight."""

    @abstractmethod
    def backward(
        self, context: LayerContext, saved: Saved, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, Any]:
        """The gradients of `x` and of the weight, or None, and under delayed scaling the amax of `grad_output`."""

    def for_experts(self, context: LayerContext, x: Array, weight: Array) -> tuple[Array, Array]:
        """The rounded input and stack of weights, for a grouped matmul."""
        raise NotImplementedError


#: On each layer that rounds.
SCHEME = Key[Scheme]("scheme")


class Backend(Protocol):
    """How a framework makes a layer round."""

    def has_fp8(self, device: Any, blocks: bool) -> bool:
        """Whether the device has FP8 matmuls, or with `blocks` those of MXFP8."""

    def convert(self, layer: Any, layout: LinearLayout, scheme: Scheme, state: Mapping[str, Any] = ...) -> None:
        """Give the layer the scheme, in place. `state` has the initial values of delayed scaling's arrays."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def amax_of(x: Array, *, rows: bool = False, across_tp: bool = False) -> Array:
    """The largest magnitude of `x` or of each row, in f32, with infinity for NaN.

    With `across_tp`, it is that of all the shards into which tp has split a row.
    """
    xp = namespace(x)
    if 0 in x.shape:
        shape = (*x.shape[:-1], 1) if rows else ()
        return xp.zeros(shape, dtype=xp.float32, device=xp.device_of(x))
    amax = xp.max(xp.abs(x), axis=-1, keepdims=True) if rows else xp.max(xp.abs(x))
    amax = xp.astype(amax, xp.float32)
    amax = xp.where(xp.isnan(amax), float("inf"), amax)
    if across_tp and active.run is not None:
        return active.run.all_reduce_max(amax, "tp")
    return amax


def emulated_matmul(a: Rounded, b: Rounded, dense_matmul: Callable[[Array, Array], Array]) -> Array:
    """What the hardware's matmul gives, but for the order and width of its sums."""
    xp = namespace(a.codes)
    if a.blocks:
        return dense_matmul(a.dense(), b.dense())
    return rescale(dense_matmul(xp.astype(a.codes, xp.float32), xp.astype(b.codes, xp.float32)), a, b)


def rescale(unscaled: Array, a: Rounded, b: Rounded) -> Array:
    """a @ b.T, from the matmul of their codes."""
    unscaled = widen(unscaled)
    column_scales = b.scales.T if b.scales.ndim else b.scales
    return unscaled * (a.scales * column_scales)


def with_block_size(layout: LinearLayout, size: int) -> LinearLayout:
    """The layout, saying that no shard may cut the weight's blocks of that size."""
    weight = replace(layout.parameters["weight"], block_size=size)
    return replace(layout, parameters={**layout.parameters, "weight": weight})
