"""Linear layers."""

import math
from collections.abc import Sequence
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array
from meshwright.linear import LayerAxes, LinearLayout, dense_layout
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.nn.transformer.norm import NormKind
from meshwright_layers.options import KernelOptions

Shape = int | Sequence[int]


class Dense(Part):
    """The plain linear layer, which `prepare` quantizes, adapts and shards. It stores (out, in)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        seeds = self.seeds(rngs)
        self.in_features = in_features
        self.out_features = out_features
        self.kernels = KernelOptions()
        self.weight = self.parameter(kernel_init, (out_features, in_features), seeds)
        self.bias = self.parameter(bias_init, (out_features,), seeds) if use_bias else None

    def linear_layout(self) -> LinearLayout:
        return dense_layout(tuple(self.weight.shape), bias=self.bias is not None)

    def as_projection(self) -> tuple[Any, ...] | None:
        """Its weight and bias, for fused projections. None if the plan names a kernel for its matmul."""
        if self.kernels.matmul:
            return None
        return self.value(self.weight), self.value(self.bias)

    def forward(self, x: Array) -> Array:
        y = ops.matmul(self.cast_for_matmul(x), self.value(self.weight), implementation=self.kernels.matmul)
        return y if self.bias is None else y + namespace(y).astype(self.value(self.bias), y.dtype)


class DenseGeneral(Part):
    """A linear layer over any axes: it contracts some axes of its input, and appends those of `features`.

    Its state is `linear.weight`, of (all outputs, all inputs), and `linear.bias`.

    Args:
        in_features: The sizes of the contracted axes.
        features: The sizes of the new axes.
        axis: The contracted axes. By default they are the last ones.
        use_bias: Whether it adds a bias.
        kernel_init: The initializer of the linear layer's weight.
        bias_init: The initializer of its bias.
        logical_axes: The logical axes of the outputs and the inputs, such as ("mlp", None). By default tensor
            parallelism splits the outputs.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
    """

    def __init__(
        self,
        in_features: Shape,
        features: Shape,
        *,
        axis: Shape | None = None,
        use_bias: bool = True,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        logical_axes: tuple[str | None, str | None] | None = None,
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        self.check_sizes(in_features=in_features, features=features)
        self.inputs = _as_tuple(in_features)
        self.outputs = _as_tuple(features)
        self.logical_axes = logical_axes
        self.axis = tuple(range(-len(self.inputs), 0)) if axis is None else _as_tuple(axis)
        if len(self.axis) != len(self.inputs):
            raise UsageError(f"DenseGeneral contracts the axes {self.axis}, so in_features needs a size for each.")
        options = {"use_bias": use_bias, "kernel_init": kernel_init, "bias_init": bias_init, "rngs": rngs}
        self.linear = self.layer_class("Dense")(math.prod(self.inputs), math.prod(self.outputs), **options)

    def layer_axes(self) -> LayerAxes:
        """The logical axes of its linear layer, for sharding."""
        return LayerAxes({} if self.logical_axes is None else {"linear": self.logical_axes})

    def forward(self, x: Array) -> Array:
        """Apply the layer.

        Args:
            x: An array whose contracted axes have the sizes `in_features`.

        Returns:
            An array with the axes of `x` that are not contracted, followed by `features`.
        """
        xp = namespace(x)
        axes = [axis % x.ndim for axis in self.axis if -x.ndim <= axis < x.ndim]
        if len(set(axes)) != len(self.axis) or tuple(x.shape[axis] for axis in axes) != self.inputs:
            raise UsageError(
                f"This {type(self).__name__} contracts the axes {self.axis} of sizes {self.inputs}, "
                f"and was given {tuple(x.shape)}."
            )
        batch_axes = [axis for axis in range(x.ndim) if axis not in axes]
        batch_shape = [x.shape[axis] for axis in batch_axes]
        x = xp.permute_dims(x, (*batch_axes, *axes))
        x = xp.reshape(x, (*batch_shape, math.prod(self.inputs)))
        return xp.reshape(self.project(self.linear, x), (*batch_shape, *self.outputs))


class LayerNormDenseGeneral(DenseGeneral):
    """A `LayerNorm` over the last axis, named `norm`, and then a `DenseGeneral` that contracts it.

    Args:
        in_features: The size of the input's last axis.
        features: The sizes of the axes that replace it.
        norm: "layernorm" or "rmsnorm".
        eps: The epsilon that the norm adds to the variance.
        zero_centered: The norm multiplies by `1 + weight`, and its weight starts at 0.
        return_norm: Return the norm's output too.
        use_bias: Whether the linear layer adds a bias.
        scale_init: The initializer of the norm's weight. By default ones, or with `zero_centered` zeros.
        kernel_init: The initializer of the linear layer's weight.
        bias_init: The initializer of its bias.
        logical_axes: The logical axes of the outputs and the inputs, such as ("mlp", None). By default tensor
            parallelism splits the outputs.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
    """

    def __init__(
        self,
        in_features: int,
        features: Shape,
        *,
        norm: NormKind = "layernorm",
        eps: float = 1e-6,
        zero_centered: bool = False,
        return_norm: bool = False,
        use_bias: bool = True,
        scale_init: Initializer | None = None,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        logical_axes: tuple[str | None, str | None] | None = None,
        rngs: Rngs = None,
    ) -> None:
        seeds = self.seeds(rngs)
        super().__init__(
            in_features,
            features,
            use_bias=use_bias,
            kernel_init=kernel_init,
            bias_init=bias_init,
            logical_axes=logical_axes,
            rngs=seeds,
        )
        self.norm = self.layer_class("LayerNorm")(
            in_features, norm=norm, eps=eps, zero_centered=zero_centered, scale_init=scale_init, rngs=seeds
        )
        self.return_norm = return_norm

    def forward(self, x: Array) -> Any:
        """Normalize, and apply the linear layer.

        Args:
            x: The input, (..., in_features).

        Returns:
            An array of (..., *features), and with `return_norm` also the norm's output.
        """
        normed = self.norm(x)
        y = super().forward(normed)
        return (y, normed) if self.return_norm else y


def _as_tuple(sizes: Shape) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
