"""The LoRA layer for Flax NNX."""

from functools import partial
from typing import Any

import jax
from flax import nnx

from meshwright import ops
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.nn.fused_projections import Projection
from meshwright_layers.nn.fused_projections.jax import is_large, projection_of, try_fused
from meshwright_layers.options import LoraOptions


class LoraLinear(nnx.Module):
    """A linear layer with a LoRA adapter: base(x) + scale * dropout(x) Aᵀ Bᵀ."""

    def __init__(self, base: Any, layout: LinearLayout, a: Any, b: Any, options: LoraOptions, seed: int) -> None:
        self.base = base
        self.layout = layout
        self.scale = options.scale
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        self.lora_A = nnx.Param(a)
        self.lora_B = nnx.Param(b)
        layer_stack = layout.stack[:-1] if layout.grouped else layout.stack
        self.dropout = nnx.data(_stacked_dropout(options.dropout, seed, layer_stack) if options.dropout else None)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    @property
    def kernel(self) -> Any:
        """The adapted kernel, so that a parent that reads it and never calls the layer still trains it."""
        update = self.scale * (self.lora_B[...] @ self.lora_A[...])
        update = self.layout.as_stored(update) if self.layout.transposed else update.mT
        return self.base.kernel[...] + update

    @property
    def bias(self) -> Any:
        return self.base.bias

    def as_projection(self) -> Projection | None:
        """The layer as a fused projection takes it. None if dropout, or the base layer, rules that out."""
        base = projection_of(self.base) if self.dropout is None else None
        if base is None:
            return None
        return Projection(base.weight, base.bias, self.lora_A[...], self.scale * self.lora_B[...])

    def __call__(self, x: jax.Array, *group_sizes: jax.Array, **options: Any) -> Any:
        """A stack of experts also takes `group_sizes`, the number of tokens for each."""
        may_fuse = not group_sizes and options.get("out_sharding") is None and is_large(x)
        projection = self.as_projection() if may_fuse else None
        if projection is not None:
            outputs = try_fused([projection], x, self.base.dtype)
            if outputs:
                return outputs[0]
        y: jax.Array = self.base(x, *group_sizes, **options)
        x = self.layout.flat_input(x).astype(y.dtype)
        if self.dropout is not None:
            x = self.dropout(x)
        matmul: Any = partial(ops.grouped_matmul, implementation=GROUPED_KERNEL.get(self)) if group_sizes else linear
        low_rank = matmul(x, self.lora_A[...], *group_sizes)
        return y + self.layout.shaped_output(matmul(low_rank, self.scale * self.lora_B[...], *group_sizes))


def is_evaluating(model: nnx.Module) -> bool:
    """Whether `eval()` was called. NNX keeps that only in the modules that act on it."""
    modules = [module for _, module in nnx.iter_modules(model)]
    flags = [vars(module).get(key) for module in modules for key in ("deterministic", "use_running_average")]
    flags = [flag for flag in flags if flag is not None]
    return bool(flags) and all(flags)


def without_adapter(layer: LoraLinear) -> Any:
    return layer.base


def dense_layer(quantized: Any, weight: jax.Array, dtype: str | None) -> nnx.Linear:
    """An `nnx.Linear` with this (out, in) weight, and a quantized layer's bias."""
    options = {"use_bias": quantized.bias is not None, "dtype": quantized.dtype}
    out_features, in_features = weight.shape
    layer = nnx.eval_shape(lambda: nnx.Linear(in_features, out_features, **options, rngs=nnx.Rngs(0)))
    layer.kernel = nnx.Param(weight.T.astype(dtype or weight.dtype))
    layer.bias = nnx.data(quantized.bias)
    return layer


def unwrap(module: nnx.Module) -> None:
    """Undo `wrap_call`, whose subclass takes the name of the class that it wraps."""
    cls: Any = type(module)
    while cls.__base__.__name__ == cls.__name__ and hasattr(vars(cls).get("__call__"), "__wrapped__"):
        cls = cls.__base__
    object.__setattr__(module, "__class__", cls)


def _stacked_dropout(rate: float, seed: int, stack: tuple[int, ...]) -> nnx.Dropout:
    """Dropout with a stream of its own for each layer of a stack."""
    dropout = nnx.Dropout(rate)
    dropout.rngs = nnx.RngStream(jax.random.split(jax.random.key(seed), stack), tag="dropout")
    return dropout
