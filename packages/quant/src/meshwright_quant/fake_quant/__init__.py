"""Linear layers that keep their dense weight, and round what they multiply.

A scheme says how, once for both frameworks. The halves give it a gradient, and the hardware's products.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from meshwright.arrays import Array, namespace, widen
from meshwright.linear import LinearLayout
from meshwright.runtime.run import active
from meshwright_quant.formats.arithmetic import in_blocks

#: The names of a layer's state under delayed scaling. Each has a row for the input, the weight and the gradient.
SCALE, HISTORY, AMAX = "fp8_scale", "fp8_amax_history", "fp8_amax"
MX_BLOCK = 32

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
class Site:
    """Where a product is taken.

    `multiply(a, b, emulate)` gives a @ b.T in f32 for rounded matrices, and `dense(a, b)` for plain ones.
    tp may have cut the layer's inputs or outputs. Gradients arrive `inflation` times too large.
    """

    multiply: Callable[[Rounded, Rounded, bool], Array]
    dense: Callable[[Array, Array], Array]
    cut_in: bool
    cut_out: bool
    inflation: int = 1


class Scheme(ABC):
    """`x` is (tokens, in) and `weight` is (out, in), both in the dtype of the products."""

    @abstractmethod
    def forward(self, site: Site, x: Array, weight: Array, scale: Array | None) -> tuple[Array, Saved, Array | None]:
        """The result, what the backward pass needs, and under delayed scaling the amax of `x` and of the weight."""

    @abstractmethod
    def backward(self, site: Site, saved: Saved, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, Any]:
        """The gradients of `x` and of the weight, where `wanted`, and under delayed scaling the amax of `dy`."""

    def for_experts(self, site: Site, x: Array, weight: Array) -> tuple[Array, Array]:
        """The rounded input and stack of weights, for a grouped product."""
        raise NotImplementedError


def amax_of(x: Array, *, rows: bool = False, is_cut: bool = False) -> Array:
    """The largest magnitude in f32, with infinity for NaN. A row that tp has cut counts whole."""
    xp = namespace(x)
    if 0 in x.shape:
        return xp.zeros((*x.shape[:-1], 1) if rows else (), dtype=xp.float32, device=xp.device_of(x))
    amax = xp.astype(xp.max(xp.abs(x), axis=-1, keepdims=True) if rows else xp.max(xp.abs(x)), xp.float32)
    amax = xp.where(xp.isnan(amax), float("inf"), amax)
    return active.run.all_reduce_max(amax, "tp") if is_cut and active.run is not None else amax


def emulate(a: Rounded, b: Rounded, dense: Callable[[Array, Array], Array]) -> Array:
    """What the hardware's product gives, but for the order and width of its sums."""
    xp = namespace(a.codes)
    if a.blocks:
        return dense(a.dense(), b.dense())
    return rescale(dense(xp.astype(a.codes, xp.float32), xp.astype(b.codes, xp.float32)), a, b)


def rescale(product: Array, a: Rounded, b: Rounded) -> Array:
    return widen(product) * (a.scales * (b.scales.T if b.scales.ndim else b.scales))


def in_blocks_of(size: int, layout: LinearLayout) -> LinearLayout:
    weight = replace(layout.parameters["weight"], block_size=size)
    return replace(layout, parameters={**layout.parameters, "weight": weight})
