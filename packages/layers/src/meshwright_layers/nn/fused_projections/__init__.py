"""Fused projections: linear layers that share an input, and their LoRA adapters, as one op.

A weight is dequantized or cast for its matmul alone, so the backward pass saves the input once, and no copy of any
weight. On a CPU the weights are concatenated for one matmul, with each adapter's A as more rows. An accelerator
multiplies far faster than it copies, so there each weight has its own matmul, which adds to its adapter's. A quantized
weight is dequantized anyway, and its adapter is merged into it on the way. That sum is rounded once, as a weight that
trains in mixed precision is.

Where a kernel of `fused_linear` serves, it reads the weights as they are stored. That is in bf16, or if the precision
lets frozen weights multiply in 16-bit integers.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from meshwright import QuantizedArray
from meshwright.arrays import Array, dtype_name, framework_of, namespace
from meshwright.kernels.adapters import LOW_RANK, concat_and_cast, scale_and_cast_b, scaled
from meshwright.kernels.dispatch import has_kernel
from meshwright.ops import adapter_gradients, fused_linear, fused_linear_backward, weight_gradient
from meshwright.quantized import dequantize

# With fewer tokens, writing a weight out would cost more than it saves.
_FEWEST_ROWS = 128

#: From an array and a dtype, to that array as the framework saves it for the backward pass.
Save = Callable[[Array, Any], Array]


class Projection(NamedTuple):
    """x @ weight.T + bias + scale * (x @ a.T) @ b.T. JAX would trace a scale, so there it is a part of `b`.

    With `int16`, its matmuls may be in 16-bit integers.
    """

    weight: Array | QuantizedArray
    bias: Array | None = None
    a: Array | None = None
    b: Array | None = None
    scale: float | None = None
    int16: bool | None = None


def has_many_rows(x: Array) -> bool:
    rows: int = math.prod(x.shape[:-1])
    return rows >= _FEWEST_ROWS


def uses_one_matmul(x: Array) -> bool:
    """Whether the weights are concatenated for a single matmul, as on a CPU."""
    return bool(namespace(x).device_kind(x) == "cpu")


def uses_one_kernel(x: Array, projections: Sequence[Projection]) -> bool:
    """Whether `fused_linear` serves. A model may have been cast or moved since it was prepared."""
    if not uses_one_matmul(x):
        return False
    if dtype_name(x) == "bfloat16":
        return has_kernel("fused_linear", framework_of(x), "cpu", "bfloat16")
    return dtype_name(x) == "float32" and all(layer.int16 for layer in projections)


def is_worth_fusing(x: Array, projections: Sequence[Projection | None], *, even_alone: bool = False) -> bool:
    layers = [layer for layer in projections if layer is not None and layer.weight.shape[1:] == x.shape[-1:]]
    if len(layers) < len(projections):
        return False
    device = namespace(x).device_kind(x)
    is_quantized = any(isinstance(layer.weight, QuantizedArray) for layer in layers)
    if device == "tpu" and is_quantized:  # Its kernel reads them faster than they can be written out.
        return False
    if device not in ("cpu", "tpu") and not is_quantized:
        return True  # A GPU then saves no cast weight, and writes a gradient in f32 at once.
    return even_alone or len(layers) > 1 or layers[0].a is not None or uses_one_kernel(x, layers)


def forward(save: Save, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    """The forward pass, for `x` of (tokens, features).

    Returns:
        Each layer's output, and the low-rank activations: `x @ a.T` of all adapters side by side, after `save`.
    """
    xp = namespace(x)
    multiply = _one_matmul if uses_one_matmul(x) else _separate_matmuls
    if uses_one_kernel(x, projections):
        multiply = _in_one_kernel
    unbiased, low_rank = multiply(save, x, projections)
    outputs = []
    for y, layer in zip(unbiased, projections, strict=True):
        if layer.bias is not None:
            y = y + xp.astype(layer.bias, y.dtype)
        outputs.append(xp.astype(y, x.dtype, copy=False))
    return outputs, low_rank


def _in_one_kernel(save: Save, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    adapters = [None if layer.a is None else (layer.a, layer.b, _scale(layer)) for layer in projections]
    *outputs, low_rank = fused_linear(x, *[layer.weight for layer in projections], adapters=adapters)
    return outputs, save(low_rank, x.dtype)


def _one_matmul(save: Save, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    xp = namespace(x)
    weights = [layer.weight for layer in projections]
    a_matrices = [layer.a for layer in projections if layer.a is not None]
    fused = xp.gemm(x, dequantize(*weights, *a_matrices, dtype=x.dtype), "nt")
    widths = [weight.shape[0] for weight in weights]
    *base_outputs, low_rank = _split_columns(fused, [*widths, sum(a.shape[0] for a in a_matrices)])
    low_rank = save(low_rank, x.dtype)
    outputs = []
    for y, x_a, layer in zip(base_outputs, _split_by_adapter(low_rank, projections), projections, strict=True):
        if layer.b is not None:
            y = xp.gemm_add(y, x_a, xp.astype(scaled(layer.b, layer.scale), x.dtype, copy=False), "nt")
        outputs.append(y)
    return outputs, low_rank


def _separate_matmuls(save: Save, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    xp = namespace(x)
    adapted = [layer for layer in projections if layer.a is not None]
    low_rank = xp.gemm(x, concat_and_cast([layer.a for layer in adapted], x.dtype), "nt") if adapted else x[:, :0]
    low_rank = save(low_rank, x.dtype)
    if _merges_adapters(x, projections):
        return [xp.gemm(x, _merged_weight(layer, x.dtype), "nt") for layer in projections], low_rank
    b_matrices = []
    if adapted:
        b_matrices = scale_and_cast_b([layer.b for layer in adapted], [layer.scale for layer in adapted], x.dtype)
    outputs = []
    for x_a, layer in zip(_split_by_adapter(low_rank, projections), projections, strict=True):
        update = None if layer.b is None else xp.gemm(x_a, b_matrices.pop(0), "nt")
        outputs.append(xp.gemm_add(update, x, _dense(layer.weight, x.dtype), "nt"))
    return outputs, low_rank


def backward(
    grad_outputs: Sequence[Array],
    x: Array,
    low_rank: Array,
    projections: Sequence[Projection],
    needs_grad: Sequence[Projection],
    *,
    needs_input_grad: bool,
) -> tuple[Array, list[Projection]]:
    """The gradients of the input and of the layers. `needs_grad` has a boolean in place of each layer's arrays."""
    xp = namespace(low_rank)
    dtype = low_rank.dtype
    is_merged = _merges_adapters(low_rank, projections)

    def add_through_weights(dx: Array | None) -> Array | None:
        if needs_input_grad and uses_one_kernel(low_rank, projections):
            pairs = zip(grad_outputs, [layer.weight for layer in projections], strict=True)
            return fused_linear_backward(*chain.from_iterable(pairs))
        if needs_input_grad:
            for dy, layer in zip(grad_outputs, projections, strict=True):
                dx = xp.gemm_add(dx, dy, _merged_weight(layer, dtype) if is_merged else _dense(layer.weight, dtype))
        return dx

    # The narrow matmul is bound by memory. Where it comes first it only writes, and the wide ones hide the sums.
    weights_come_first = uses_one_matmul(low_rank)
    dx = add_through_weights(None) if weights_come_first else None
    adapted = [(dy, layer) for dy, layer in zip(grad_outputs, projections, strict=True) if layer.a is not None]
    adapter_grads: list[Array] = []
    if adapted:
        arrays = [array for dy, layer in adapted for array in (dy, layer.a, layer.b)]
        scales = [_scale(layer) for _, layer in adapted]
        adapter_grads += adapter_gradients(low_rank, x, dx, *arrays, scales=scales, for_input=not is_merged)
        dx = None if is_merged else adapter_grads.pop(0)
    if not weights_come_first:
        dx = add_through_weights(dx)

    gradients = []
    for dy, layer, needs in zip(grad_outputs, projections, needs_grad, strict=True):
        d_weight = _weight_gradient(dy, x, layer.weight) if needs.weight else None
        d_bias = xp.sum(dy, axis=0, dtype=layer.bias.dtype) if needs.bias and layer.bias is not None else None
        d_a = None if layer.a is None else adapter_grads.pop(0)
        d_b = None if layer.a is None else adapter_grads.pop(0)
        gradients.append(Projection(d_weight, d_bias, d_a, d_b))
    return dx, gradients


def _weight_gradient(dy: Array, x: Array, weight: Array) -> Array:
    if dtype_name(weight) == "float32" and uses_one_matmul(x):
        return weight_gradient(dy, x)
    return namespace(x).gemm_as(weight.dtype, dy, x, "tn")


def _merges_adapters(x: Array, projections: Sequence[Projection]) -> bool:
    """Whether every adapter is merged into its quantized weight as that is dequantized."""
    if uses_one_matmul(x):
        return False
    return all(
        isinstance(layer.weight, QuantizedArray) and layer.a.shape[0] <= LOW_RANK
        for layer in projections
        if layer.a is not None
    )


def _merged_weight(layer: Projection, dtype: Any) -> Array:
    if layer.a is None:
        return _dense(layer.weight, dtype)
    return dequantize(layer.weight, dtype=dtype, a=layer.a, b=layer.b, scale=_scale(layer))


def _scale(layer: Projection) -> float:
    return 1.0 if layer.scale is None else layer.scale


def _dense(weight: Array | QuantizedArray, dtype: Any) -> Array:
    is_ready = not isinstance(weight, QuantizedArray) and weight.dtype == dtype
    return weight if is_ready else dequantize(weight, dtype=dtype)


def _split_by_adapter(low_rank: Array, projections: Sequence[Projection]) -> list[Array]:
    """Each layer's `x @ a.T`, which has no columns if the layer has no adapter."""
    ranks = [0 if layer.a is None else layer.a.shape[0] for layer in projections]
    return _split_columns(low_rank, ranks)


def _split_columns(x: Array, widths: list[int]) -> list[Array]:
    return [x[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
