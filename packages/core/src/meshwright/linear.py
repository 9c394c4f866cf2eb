"""The protocol that dense, quantized and adapted linear layers share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, runtime_checkable

from meshwright.arrays import Array, namespace
from meshwright.interfaces import Quantizer

__all__ = ["LayerAxes", "LinearLayer", "LinearLayout", "LinearParameter", "dense_layout"]


@dataclass(frozen=True)
class LinearParameter:
    """Where a layer keeps one parameter, and along which axes it follows the layer's features.

    Axes are negative, so that they also hold for a stack of layers. None means that the parameter
    has no such axis. It may be cut along `in_axis` only at multiples of `block_size` features.
    """

    path: str
    out_axis: int | None
    in_axis: int | None
    block_size: int = 1


@dataclass(frozen=True)
class LinearLayout:
    """What the rest of Meshwright knows about a linear layer.

    `parameters` is keyed by role, which is also the end of the tensor's name in files: "weight" or else
    "codes", "scales" and perhaps "scale_table"; "bias"; "lora_A.weight" and "lora_B.weight". A layer with both
    a "weight" and a `quantizer` rounds it in each pass. `stack` is the leading shape of a stack of layers.
    `transposed` says that the dense weight is, or was, (in, out). If `grouped`, the stack's last axis holds
    experts, and the layer is called as `(rows, sizes)`. `state` has the roles and paths of its other arrays.

    Features may span several axes, as heads do. `in_shape` or `out_shape` then has their sizes, which the layer's
    input or output ends with, and which its dense weight and bias have too. A parameter's axis is the first of them.
    A layer with its `own_product` multiplies by a function of its user's, and one with its `own_adapter` adds the
    result of its child `lora`.
    """

    in_features: int
    out_features: int
    parameters: Mapping[str, LinearParameter]
    stack: tuple[int, ...] = ()
    transposed: bool = False
    quantizer: Quantizer | None = None
    grouped: bool = False
    state: tuple[tuple[str, str], ...] = ()
    in_shape: tuple[int, ...] = ()
    out_shape: tuple[int, ...] = ()
    own_product: bool = False
    own_adapter: bool = False

    @property
    def feature_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The last axes of the layer's output, and those of its input."""
        return self.out_shape or (self.out_features,), self.in_shape or (self.in_features,)

    @property
    def is_plain(self) -> bool:
        """Whether the layer is only a product of (..., in) with a matrix, and perhaps a bias."""
        return not (self.in_shape or self.out_shape or self.own_product or self.own_adapter)

    def axes_of_features(self, spec: Iterable[Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names on the outputs and on the inputs, in a spec for the dimensions of a Flax kernel."""
        entries = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec][len(self.stack) :]
        count = len(self.feature_shapes[1])
        return tuple(chain(*entries[count:])), tuple(chain(*entries[:count]))

    def flat_input(self, x: Array) -> Array:
        """The layer's input as (..., in)."""
        return _joined(x, len(self.in_shape)) if self.in_shape else x

    def shaped_output(self, y: Array) -> Array:
        """A result of (..., out) as the layer gives it. It may be one device's share."""
        return _parted(y, self.out_shape) if self.out_shape else y

    def as_matrix(self, weight: Array) -> Array:
        """The dense weight, or one device's share of it, as (..., out, in)."""
        if not self.transposed:
            return weight
        if self.out_shape:
            weight = _joined(weight, len(self.out_shape))
        if self.in_shape:
            *lead, outputs = weight.shape
            weight = weight.reshape(*lead[: -len(self.in_shape)], -1, outputs)
        return namespace(weight).matrix_transpose(weight)

    def as_stored(self, matrix: Array) -> Array:
        """The inverse of `as_matrix`."""
        if not self.transposed:
            return matrix
        weight = namespace(matrix).matrix_transpose(matrix)
        if self.in_shape:
            weight = weight.reshape(*weight.shape[:-2], -1, *self.in_shape[1:], weight.shape[-1])
        return self.shaped_output(weight)


def _joined(x: Array, axes: int) -> Array:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def _parted(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // math.prod(shape[1:]), *shape[1:])


@runtime_checkable
class LinearLayer(Protocol):
    """A module that maps (..., in) to (..., out), and describes its parameters."""

    def linear_layout(self) -> LinearLayout: ...


@dataclass(frozen=True)
class LayerAxes:
    """What a module's `layer_axes()` says of its own linear layers, so that sharding needs no rules for them.

    `layers` has the logical axes of each one's outputs and inputs. If the module `takes_parts`, tp may hand it only
    this device's share of those features, which the children named in `between` then see too. `heads` has the
    numbers of query and of key heads, which tp must not cut.
    """

    layers: Mapping[str, tuple[str | None, str | None]]
    takes_parts: bool = False
    between: tuple[str, ...] = ()
    heads: tuple[int, int] | None = None


def dense_layout(shape: tuple[int, ...], *, bias: bool, transposed: bool = False, path: str = "weight") -> LinearLayout:
    """The layout of a plain layer whose weight has this shape."""
    out_axis, in_axis = (-1, -2) if transposed else (-2, -1)
    parameters = {"weight": LinearParameter(path, out_axis, in_axis)}
    if bias:
        parameters["bias"] = LinearParameter("bias", -1, None)
    return LinearLayout(shape[in_axis], shape[out_axis], parameters, shape[:-2], transposed)


def kernel_layout(
    stack: tuple[int, ...], inputs: tuple[int, ...], outputs: tuple[int, ...], *, bias: bool
) -> LinearLayout:
    """The layout of a Flax layer whose kernel is (*stack, *inputs, *outputs)."""
    parameters = {"weight": LinearParameter("kernel", -len(outputs), -len(outputs) - len(inputs))}
    if bias:
        parameters["bias"] = LinearParameter("bias", -len(outputs), None)
    return LinearLayout(
        math.prod(inputs),
        math.prod(outputs),
        parameters,
        stack,
        transposed=True,
        in_shape=inputs if len(inputs) > 1 else (),
        out_shape=outputs if len(outputs) > 1 else (),
    )
