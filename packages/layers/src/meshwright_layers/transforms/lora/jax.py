"""The LoRA and DoRA layers for Flax NNX."""

from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import jax
from flax import nnx

from meshwright import ops
from meshwright.arrays import widen
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.models.jax.head import add_tied_head as add_tied_head
from meshwright_layers.nn.fused_projections import Projection
from meshwright_layers.nn.fused_projections.jax import is_large, project, projection_of, try_fused
from meshwright_layers.transforms.lora import dora
from meshwright_layers.transforms.lora.heads import extended_input, extended_rows, extended_weight
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, MAGNITUDE, Parts, base_weight


class LoraLinear(nnx.Module):
    """A linear layer with a LoRA adapter: base(x) + scale * dropout(x) Aᵀ Bᵀ."""

    lora_A: nnx.Param[jax.Array]
    lora_B: nnx.Param[jax.Array]

    def __init__(
        self, base: Any, layout: LinearLayout, arrays: Mapping[str, Any], scale: float, dropout: float, seed: int
    ) -> None:
        self.base = base
        self.layout = layout
        self.scale = scale
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        for name, array in arrays.items():
            setattr(self, name, nnx.Param(array))
        layer_stack = layout.stack[:-1] if layout.grouped else layout.stack
        self.dropout = nnx.data(_stacked_dropout(dropout, seed, layer_stack) if dropout else None)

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
        return Projection(base.weight, base.bias, self.lora_A[...], self.scale * self.lora_B[...], int16=base.int16)

    def as_head(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An input and a dense weight whose product is the layer's, without its bias."""
        factors = self._factors()
        weight = extended_weight(base_weight(self.layout, self._part), self.lora_B[...], self.scale, factors, x)
        return self.head_input(x), weight

    def head_input(self, x: jax.Array) -> Any:
        """The input of `as_head`."""
        return extended_input(x, self._dropped(x), self.lora_A[...], is_dora=MAGNITUDE in self.layout.parameters)

    def head_rows(self, rows: jax.Array, tokens: jax.Array, like: jax.Array) -> Any:
        """The rows that the weight of `as_head` would have for some tokens, if the base had these."""
        b = self.lora_B[...][tokens]
        return extended_rows(rows, self.lora_A[...], b, self.scale, self._magnitudes_of(tokens), like)

    def __call__(self, x: jax.Array, *group_sizes: jax.Array, **options: Any) -> Any:
        """A stack of experts also takes `group_sizes`, the number of tokens for each."""
        may_fuse = not group_sizes and options.get("out_sharding") is None and is_large(x)
        projection = self.as_projection() if may_fuse else None
        if projection is not None:
            outputs = try_fused([projection], x, self.base.dtype)
            if outputs:
                return outputs[0]
        y = project([self.base], x)[0] if may_fuse and not options else self.base(x, *group_sizes, **options)
        return y + self._update(self._dropped(x.astype(y.dtype)), *group_sizes)

    def _dropped(self, x: jax.Array) -> jax.Array:
        return x if self.dropout is None else self.dropout(x)

    def _update(self, x: jax.Array, *group_sizes: jax.Array) -> Any:
        matmul: Any = partial(ops.grouped_matmul, implementation=GROUPED_KERNEL.get(self)) if group_sizes else linear
        low_rank = matmul(self.layout.flat_input(x), self.lora_A[...], *group_sizes)
        return self.layout.shaped_output(matmul(low_rank, self.scale * self.lora_B[...], *group_sizes))

    def _part(self, role: str) -> Any:
        return attrgetter(self.layout.parameters[role].path)(self)[...]

    def _factors(self) -> jax.Array | None:
        """What each output is multiplied by, if anything."""
        return None

    def _magnitudes_of(self, outputs: jax.Array) -> jax.Array | None:
        return None


class DoraLinear(LoraLinear):
    """A linear layer with a DoRA adapter: LoRA's output, but for the bias, times m / |W + scale * B A| by rows.

    It has no `as_projection` of its own, so it is never fused with its neighbours.
    """

    #: Whether `lora_magnitude` has been divided by the norms already.
    is_normalized = False

    @property
    def kernel(self) -> Any:
        return super().kernel * self.layout.shaped_output(self._factors())

    def __call__(self, x: jax.Array, *group_sizes: jax.Array, **options: Any) -> Any:
        if self.dropout is None or self.dropout.deterministic:
            unscaled = super().__call__(x, **options)
            y = unscaled
        else:  # As in PEFT, all that differs from the base sees the input after dropout.
            y = self.base(x, **options)
            dropped = self._dropped(x.astype(y.dtype))
            update = self._update(dropped)
            unscaled = self.base(dropped, **options) + update
            y = y + update
        unbiased = widen(unscaled) if self.bias is None else widen(unscaled) - widen(self.bias[...])
        return y + (unbiased * self.layout.shaped_output(self._factors() - 1)).astype(y.dtype)

    def _factors(self) -> Any:
        return self._part(MAGNITUDE) if self.is_normalized else self._factors_of(self._part)

    def _magnitudes_of(self, outputs: jax.Array) -> Any:
        magnitudes = self._part(MAGNITUDE)[outputs]
        if not self.is_normalized:
            return magnitudes
        frozen = base_weight(self.layout, self._part)[outputs]
        return magnitudes * dora.squared_norms(frozen, self.lora_A[...], self.lora_B[...][outputs], self.scale) ** 0.5

    def _factors_of(self, parts: Parts) -> Any:
        frozen = base_weight(self.layout, parts, self.in_features)
        squares = dora.squared_norms(frozen, parts(LORA_A), parts(LORA_B), self.scale)
        if self.in_features < self.layout.in_features:  # Inside `shard_map`, with a shard of the input features.
            squares = jax.lax.psum(squares, "tp")
        return dora.row_factors(parts(MAGNITUDE), squares)


def normalize_dora(model: nnx.Module) -> None:
    """For generation, divide DoRA's magnitudes by their norms once. Those take longer than a step.

    Args:
        model: A copy that will not train. The variables that it shares with its original are not changed.
    """
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, DoraLinear):
            layer.lora_magnitude = nnx.Param(_stacked_factors(nnx.split(layer)))  # type: ignore[attr-defined]
            layer.is_normalized = True


@jax.jit
def _stacked_factors(split_layer: Any) -> Any:
    """One layer of the stack at a time, since a quantized stack would not fit dense."""
    layer = nnx.merge(*split_layer)
    if not layer.layout.stack:
        return layer._factors()
    stacks = {role: layer._part(role) for role in layer.layout.parameters}
    return jax.lax.map(lambda parts: layer._factors_of(parts.__getitem__), stacks)


def mark_head(model: nnx.Module, layer: nnx.Module) -> None:
    """The decoder asks its head for `as_head` by itself."""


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
