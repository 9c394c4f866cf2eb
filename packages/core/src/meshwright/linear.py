"""Linear layers: the protocol by which dense, quantized and adapted ones describe their parameters."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, runtime_checkable

from meshwright.arrays import Array, namespace
from meshwright.interfaces import Quantizer

__all__ = ["LayerAxes", "LinearLayer", "LinearLayout", "LinearParameter", "dense_layout", "quantized_parameters"]


@dataclass(frozen=True)
class LinearParameter:
    """One parameter of a linear layer: where it is, and which of its axes follow the layer's features.

    Axes are negative, so that they also hold for a stack of layers.

    Attributes:
        path: Its dotted path inside the layer.
        out_axis: The axis that follows the output features, or None if it has none.
        in_axis: The axis that follows the input features, or None if it has none.
        block_size: It may be sharded along `in_axis` only at multiples of this many features.
    """

    path: str
    out_axis: int | None
    in_axis: int | None
    block_size: int = 1


@dataclass(frozen=True)
class LinearLayout:
    """The layout of a linear layer: all that the rest of Meshwright knows about it.

    Attributes:
        in_features: The number of input features.
        out_features: The number of output features.
        parameters: By role, which is also the end of the tensor's name in files: "weight" or else "codes", "scales"
            and the rest of `quantized_parameters`; "bias"; "lora_A.weight" and "lora_B.weight".
        stack: The leading shape of a stack of layers.
        transposed: Whether the dense weight is, or was, (in, out).
        quantizer: The weight's format. A layer that also has a "weight" rounds it in each pass.
        grouped: Whether the stack's last axis holds experts. The layer is then called as `(rows, sizes)`.
        state: The roles and paths of its arrays that are not parameters.
        in_shape: Where the input features span several axes, as heads do, their sizes. The layer's input ends with
            them, and its dense weight has them too. A parameter's axis is the first of them.
        out_shape: The same for the output features, which the bias has too.
        has_custom_matmul: Whether the layer multiplies with a function of its user's, such as Flax's `dot_general`.
        has_builtin_lora: Whether the layer adds the result of its child `lora`, as Flax's `LoRALinear` does.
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
    has_custom_matmul: bool = False
    has_builtin_lora: bool = False

    @property
    def feature_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The last axes of the layer's output, and those of its input."""
        return self.out_shape or (self.out_features,), self.in_shape or (self.in_features,)

    @property
    def is_plain(self) -> bool:
        """Whether the layer is only a matmul of (..., in) with a matrix, and perhaps a bias."""
        return not (self.in_shape or self.out_shape or self.has_custom_matmul or self.has_builtin_lora)

    def axes_of_features(self, spec: Iterable[Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The mesh axes that shard the output features, and those that shard the input features.

        Args:
            spec: A `PartitionSpec` for the dimensions of a Flax kernel.
        """
        names = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
        names = names[len(self.stack) :]
        in_axes = len(self.feature_shapes[1])
        return tuple(chain(*names[in_axes:])), tuple(chain(*names[:in_axes]))

    def flat_input(self, x: Array) -> Array:
        """Reshape the layer's input to (..., in).

        Args:
            x: An input, which ends with `in_shape` if there is one.
        """
        return _flatten_last(x, len(self.in_shape)) if self.in_shape else x

    def shaped_output(self, y: Array) -> Array:
        """Reshape a result to what the layer returns, which ends with `out_shape` if there is one.

        Args:
            y: A result of (..., out), or one device's shard of it.
        """
        return _unflatten_last(y, self.out_shape) if self.out_shape else y

    def as_matrix(self, weight: Array) -> Array:
        """Reshape and transpose the dense weight to (..., out, in).

        Args:
            weight: The weight as the layer stores it, or one device's shard of it.
        """
        if not self.transposed:
            return weight
        if self.out_shape:
            weight = _flatten_last(weight, len(self.out_shape))
        if self.in_shape:
            *lead, outputs = weight.shape
            weight = weight.reshape(*lead[: -len(self.in_shape)], -1, outputs)
        return namespace(weight).matrix_transpose(weight)

    def as_stored(self, matrix: Array) -> Array:
        """Reshape and transpose a weight to how the layer stores it. This is the inverse of `as_matrix`.

        Args:
            matrix: The weight as (..., out, in).
        """
        if not self.transposed:
            return matrix
        weight = namespace(matrix).matrix_transpose(matrix)
        if self.in_shape:
            weight = weight.reshape(*weight.shape[:-2], -1, *self.in_shape[1:], weight.shape[-1])
        return self.shaped_output(weight)


def _flatten_last(x: Array, axes: int) -> Array:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def _unflatten_last(x: Array, shape: tuple[int, ...]) -> Array:
    """The first of the new axes takes what is left, since `x` may be a shard."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // math.prod(shape[1:]), *shape[1:])


@runtime_checkable
class LinearLayer(Protocol):
    """Protocol of a module that maps (..., in) to (..., out), and describes its parameters."""

    def linear_layout(self) -> LinearLayout:
        """The layer's layout."""


@dataclass(frozen=True)
class LayerAxes:
    """The logical axes of a module's linear layers, which its `layer_axes()` returns in place of partition rules.

    Attributes:
        layers: By a linear layer's name, the logical axes of its outputs and of its inputs.
        accepts_shards: Whether tensor parallelism may hand the module only this device's shard of those features.
        between: The names of the children that then see such shards too.
        heads: The numbers of query heads and of key heads. Tensor parallelism must not split a head.
    """

    layers: Mapping[str, tuple[str | None, str | None]]
    accepts_shards: bool = False
    between: tuple[str, ...] = ()
    heads: tuple[int, int] | None = None


def dense_layout(shape: tuple[int, ...], *, bias: bool, transposed: bool = False, path: str = "weight") -> LinearLayout:
    """The layout of a plain dense layer.

    Args:
        shape: The weight's shape: (..., out, in), where the leading axes are a stack of layers.
        bias: Whether it has a parameter `bias`.
        transposed: Whether the weight is (..., in, out).
        path: The weight's name in the layer.

    >>> layout = dense_layout((5, 3), bias=False)
    >>> layout.in_features, layout.out_features
    (3, 5)
    """
    out_axis, in_axis = (-1, -2) if transposed else (-2, -1)
    parameters = {"weight": LinearParameter(path, out_axis, in_axis)}
    if bias:
        parameters["bias"] = LinearParameter("bias", -1, None)
    return LinearLayout(shape[in_axis], shape[out_axis], parameters, shape[:-2], transposed)


def quantized_parameters(quantizer: Quantizer) -> dict[str, LinearParameter]:
    """The parameters that hold a quantized weight, by role. They are the `parts` of a `QuantizedArray`.

    Args:
        quantizer: The weight's format.
    """
    block_size = quantizer.block_size or 1
    are_blocks_runs = quantizer.block_size is not None and "column" not in quantizer.extra_arrays.values()
    axes: dict[str, tuple[int | None, int | None]] = {
        "block": (-2, -1 if are_blocks_runs else None),
        "column": (None, -1),
    }
    parameters = {
        "codes": LinearParameter("codes", -2, -1, block_size),
        "scales": LinearParameter("scales", *axes["block"], block_size),
    }
    if quantizer.has_scale_table:
        parameters["scale_table"] = LinearParameter("scale_table", out_axis=None, in_axis=None)
    for name, kind in quantizer.extra_arrays.items():
        parameters[name] = LinearParameter(name, *axes[kind], block_size)
    return parameters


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
