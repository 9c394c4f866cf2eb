"""Products with a dense weight, a quantized one, or a stack of experts of either kind. They share two kernels."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from meshwright import QuantizedArray
from meshwright.arrays.jax import match_varying_axes
from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.blocks import LANES, ceil_div, fitted, rounded_up
from meshwright_kernels_tpu.jax.groups import group_and_block, own_rows, visits
from meshwright_kernels_tpu.jax.launching import Refs, dot, launch, padded, vmem_room
from meshwright_kernels_tpu.jax.matrices import Format, block_scales


class _Product(NamedTuple):
    """A weight is stored (groups, height, width). The product is with its transpose, unless it goes `down` it."""

    name: str
    format: Format | None
    height: int
    width: int
    down: bool = False


def matmul(x: Array, weight: Array, *, transposed: bool) -> Array:
    product = _Product("matmul", None, weight.shape[0], weight.shape[1], transposed)
    return _of_rows(product, x, weight.astype(x.dtype)[None], None, None)


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    product = _Product("quantized_matmul", Format.of(weight), weight.shape[0], weight.shape[1])
    return _of_rows(product, x, weight.codes[None], block_scales(weight)[None], None)


def grouped_matmul(x: Array, weight: Array | QuantizedArray, sizes: Array) -> Array:
    product = _Product("grouped_matmul", None, weight.shape[1], weight.shape[2])
    if isinstance(weight, QuantizedArray):
        return _of_rows(product._replace(format=Format.of(weight)), x, weight.codes, block_scales(weight), sizes)
    return _of_rows(product, x, weight.astype(x.dtype), None, sizes)


def _of_rows(product: _Product, x: Array, weight: Array, scales: Array | None, sizes: Array | None) -> Array:
    shape = *x.shape[:-1], product.width if product.down else product.height
    if not x.size or not weight.size:
        return jnp.zeros(shape, x.dtype)
    arrays = [x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, scales, sizes]
    return _differentiable(product, *match_varying_axes(arrays, arrays)).reshape(shape)


def _blocks(product: _Product, x: Array) -> tuple[int, int, int]:
    """Of the rows, and of the weight's height and width."""
    size = x.dtype.itemsize

    def needs(m: int, k: int, n: int) -> int:
        # Two buffers of each array, the f32 sums, and what the compiler holds between steps.
        return (3 * size + 2) * m * k + (2 * size + 8) * m * n + (20 if product.format else 3 * size + 2) * k * n

    sizes = blocks.choose(product.name, vmem_room(x), needs)
    height, width = (sizes["k"], sizes["n"]) if product.down else (sizes["n"], sizes["k"])
    unit = LANES * (product.format.per_byte if product.format else 1)
    return fitted(len(x), sizes["m"], 16), fitted(product.height, height), fitted(product.width, width, unit)


def _multiply(product: _Product, x: Array, weight: Array, scales: Array | None, sizes: Array | None) -> Array:
    rows, height, width = _blocks(product, x)
    kind = product.format
    down = product.down
    stored = width // kind.per_byte if kind else width
    depth, columns, result = (height, width, product.width) if down else (width, height, product.height)
    steps = ceil_div(x.shape[1], depth)
    scalars, count = (
        ({}, ceil_div(len(x), rows)) if sizes is None else visits(sizes, len(x), rows, of_empty_groups=False)
    )

    def weight_index(column: Any, visit: Any, step: Any, *scalars: Any) -> Any:
        return group_and_block(visit, *scalars)[0], *((step, column) if down else (column, step))

    def scale_index(*at: Any) -> Any:
        group, down_it, along_it = weight_index(*at)
        return group, along_it if kind and kind.block else 0, 0, down_it

    def kernel(refs: Refs) -> None:
        visit = pl.program_id(1)
        step = pl.program_id(2)

        @pl.when(step == 0)
        def _() -> None:
            refs.sums[...] = jnp.zeros_like(refs.sums)

        if kind:
            dense = kind.transposed(refs.weight[...], refs.scales[...], x.dtype)
            refs.sums[...] += dot(refs.x[...], dense, (1, 1 if down else 0))
        else:
            refs.sums[...] += dot(refs.x[...], refs.weight[...], (1, 0 if down else 1))

        @pl.when(step == steps - 1)
        def _() -> None:
            sums = refs.sums[...]
            if sizes is not None:
                sums = jnp.where(own_rows(refs, visit, sums.shape), sums, refs.y[...].astype(jnp.float32))
            refs.y[...] = sums.astype(x.dtype)

    x_blocks = pl.BlockSpec((rows, depth), lambda _, visit, step, *rest: (group_and_block(visit, *rest)[1], step))
    y_blocks = pl.BlockSpec((rows, columns), lambda column, visit, _, *rest: (group_and_block(visit, *rest)[1], column))
    inputs = {"x": (padded(x, rows, depth), x_blocks)}
    inputs["weight"] = padded(weight, height, stored), pl.BlockSpec((None, height, stored), weight_index)
    if kind and scales is not None:
        by_step = padded(kind.scale_rows(scales, stored), height)
        inputs["scales"] = by_step, pl.BlockSpec((None, None, by_step.shape[2], height), scale_index)
    shape = rounded_up(len(x), rows), rounded_up(result, columns)
    y = launch(
        kernel,
        product.name,
        parallel=(shape[1] // columns, *[count] * (sizes is None)),
        in_order=(*[count] * (sizes is not None), steps),
        scalars=scalars,
        inputs=inputs,
        outputs={"y": (jax.ShapeDtypeStruct(shape, x.dtype), y_blocks)},
        scratch={"sums": (rows, columns)},
        operations=2 * x.size * result,
    )["y"][: len(x), :result]
    # No group writes the rows after the last.
    return y if sizes is None else jnp.where(jnp.arange(len(x))[:, None] < scalars["bounds"][-1], y, 0)


def _weight_gradient(product: _Product, left: Array, right: Array, sizes: Array | None) -> Array:
    """For each group, the transpose of its rows of `left` times its rows of `right`."""
    rows, height, width = _blocks(product, left)
    total = len(left)
    rows = rounded_up(rows, LANES)
    scalars, count = ({}, ceil_div(total, rows)) if sizes is None else visits(sizes, total, rows, of_empty_groups=True)

    def kernel(refs: Refs) -> None:
        visit = pl.program_id(2)
        both = [refs.left[...], refs.right[...]]
        is_first = visit == 0
        is_last = visit == pl.num_programs(2) - 1
        if sizes is not None:
            is_first |= refs.groups[jnp.maximum(visit - 1, 0)] != refs.groups[visit]
            is_last |= refs.groups[visit + 1] != refs.groups[visit]
            both = [jnp.where(own_rows(refs, visit, x.shape), x.astype(jnp.float32), 0).astype(x.dtype) for x in both]

        @pl.when(is_first)
        def _() -> None:
            refs.sums[...] = jnp.zeros_like(refs.sums)

        refs.sums[...] += dot(both[0], both[1], (0, 0))

        @pl.when(is_last)
        def _() -> None:
            refs.dw[...] = refs.sums[...].astype(left.dtype)

    def factor(x: Array, size: int, axis: int) -> tuple[Array, pl.BlockSpec]:
        return padded(x, rows, size), pl.BlockSpec((rows, size), lambda *at: (group_and_block(*at[2:])[1], at[axis]))

    shape = 1 if sizes is None else len(sizes), rounded_up(product.height, height), rounded_up(product.width, width)
    dw_blocks = pl.BlockSpec((None, height, width), lambda i, j, *rest: (group_and_block(*rest)[0], i, j))
    return launch(
        kernel,
        f"{product.name}_weight_gradient",
        parallel=(shape[1] // height, shape[2] // width),
        in_order=(count,),
        scalars=scalars,
        inputs={"left": factor(left, height, 0), "right": factor(right, width, 1)},
        outputs={"dw": (jax.ShapeDtypeStruct(shape, left.dtype), dw_blocks)},
        scratch={"sums": (height, width)},
        operations=2 * left.size * right.shape[1],
    )["dw"][:, : product.height, : product.width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: _Product, *arrays: Any) -> Array:
    return _multiply(product, *arrays)


def _forward(product: _Product, x: Array, *weight: Any) -> Any:
    return _multiply(product, x, *weight), (None if product.format else x, *weight)


def _backward(product: _Product, kept: Any, dy: Array) -> Any:
    """The compiler drops the kernel of a gradient that nothing uses."""
    x, weight, scales, sizes = kept
    dx = _multiply(product._replace(down=not product.down), dy, weight, scales, sizes)
    left, right = (x, dy) if product.down else (dy, x)
    dw = None if product.format else _weight_gradient(product, left, right, sizes)
    return dx, dw, None, None


_differentiable.defvjp(_forward, _backward)
