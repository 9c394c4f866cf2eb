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
from meshwright_layers.nn.fused_projections.jax import is_large, projection_of, try_joined
from meshwright_layers.options import LoraOptions


class LoraLinear(nnx.Module):
    """base(x) + scale * dropout(x) Aᵀ Bᵀ."""

    def __init__(self, base: Any, layout: LinearLayout, a: Any, b: Any, options: LoraOptions, seed: int) -> None:
        self.base = base
        self.layout = layout
        self.scale = options.scale
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        self.lora_A = nnx.Param(a)
        self.lora_B = nnx.Param(b)
        layers = layout.stack[:-1] if layout.grouped else layout.stack
        self.dropout = nnx.data(_stacked_dropout(options.dropout, seed, layers) if options.dropout else None)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    @property
    def kernel(self) -> Any:
        """The adapted kernel, so that a parent that reads it and never calls the layer still trains it."""
        update = self.scale * (self.lora_B[...] @ self.lora_A[...])
        return self.base.kernel[...] + (self.layout.as_stored(update) if self.layout.transposed else update.mT)

    @property
    def bias(self) -> Any:
        return self.base.bias

    def as_projection(self) -> Projection | None:
        base = projection_of(self.base) if self.dropout is None else None
        return base and Projection(base.weight, base.bias, self.lora_A[...], self.scale * self.lora_B[...])

    def __call__(self, x: jax.Array, *sizes: jax.Array, **options: Any) -> Any:
        if (
            not sizes
            and options.get("out_sharding") is None
            and is_large(x)
            and (own := self.as_projection())
            and (outputs := try_joined([own], x, self.base.dtype))
        ):
            return outputs[0]
        y: jax.Array = self.base(x, *sizes, **options)
        x = self.layout.flat_input(x).astype(y.dtype)
        product: Any = partial(ops.grouped_matmul, implementation=GROUPED_KERNEL.get(self)) if sizes else linear
        low = product(x if self.dropout is None else self.dropout(x), self.lora_A[...], *sizes)
        return y + self.layout.shaped_output(product(low, self.scale * self.lora_B[...], *sizes))


def is_evaluating(model: nnx.Module) -> bool:
    """Whether `eval()` was called. NNX keeps that only in the modules that act on it."""
    modules = [vars(module) for _, module in nnx.iter_modules(model)]
    flags = [
        own[key] for own in modules for key in ("deterministic", "use_running_average") if own.get(key) is not None
    ]
    return bool(flags) and all(flags)


def without_adapter(layer: LoraLinear) -> Any:
    return layer.base


def dense_layer(quantized: Any, weight: jax.Array, dtype: str | None) -> nnx.Linear:
    """A stock layer with this (out, in) weight, and a quantized layer's bias."""
    options = {"use_bias": quantized.bias is not None, "dtype": quantized.dtype}
    layer = nnx.eval_shape(lambda: nnx.Linear(weight.shape[1], weight.shape[0], **options, rngs=nnx.Rngs(0)))
    layer.kernel = nnx.Param(weight.T.astype(dtype or weight.dtype))
    layer.bias = nnx.data(quantized.bias)
    return layer


def unwrap(module: nnx.Module) -> None:
    """Undo `wrap_call`, whose subclass takes the name of the class that it wraps."""
    kind: Any = type(module)
    while kind.__base__.__name__ == kind.__name__ and hasattr(vars(kind).get("__call__"), "__wrapped__"):
        kind = kind.__base__
    object.__setattr__(module, "__class__", kind)


def _stacked_dropout(rate: float, seed: int, stack: tuple[int, ...]) -> nnx.Dropout:
    """Dropout with a stream of its own for each layer of a stack."""
    dropout = nnx.Dropout(rate)
    dropout.rngs = nnx.RngStream(jax.random.split(jax.random.key(seed), stack), tag="dropout")
    return dropout
