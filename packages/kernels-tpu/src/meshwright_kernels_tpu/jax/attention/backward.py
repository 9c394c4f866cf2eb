"""The backward pass, in one kernel: a span of keys has its gradients in VMEM while all its queries pass by."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from meshwright_kernels_tpu.blocks import LANES, ceil_div, rounded_up
from meshwright_kernels_tpu.jax.attention import pairs, steps
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, Marks, Rules
from meshwright_kernels_tpu.jax.launching import Refs, clear, dot, launch, padded


def backward(
    rules: Rules,
    arrays: tuple[Any, ...],
    marks: Marks,
    incoming: dict[str, Array],
    queries: int,
    keys: int,
    *,
    room: int,
    for_bias: bool,
) -> tuple[Any, ...]:
    """The gradients of q, k, v and the scores, in f32. `room` bytes may hold those of keys and values.

    `incoming` has the output's gradient `dy`, and each query's three `statistics`: the shift that turns its scores into
    weights, the mean of their gradients, and with a bias the factor that turns them into probabilities.
    """
    q, k, v, _ = arrays
    length = q.shape[3]
    kv_length = k.shape[2]
    seen = steps.visible_blocks(rules, marks, (length, kv_length), queries, keys)
    # Two buffers of f32 for each.
    block_bytes = 8 * keys * sum(rounded_up(x.shape[3], LANES) for x in (k, v))
    spans = ceil_div(seen.shape[2], max(1, room // block_bytes))
    blocks = ceil_div(seen.shape[2], spans)
    seen = padded(seen, blocks)

    def one_span(first: Any) -> dict[str, Array]:
        listed = steps.steps_of(lax.dynamic_slice_in_dim(seen, first, blocks, 2), first)
        return _span(rules, arrays, marks, incoming, (queries, keys, blocks), listed, first, for_bias=for_bias)

    def add_span(dq: Array, first: Array) -> tuple[Array, dict[str, Array]]:
        found = one_span(first)
        return dq + found.pop("dq"), found

    if seen.shape[2] == blocks:
        found = one_span(0)
    else:
        zeros = jnp.zeros_like(padded(q, queries), jnp.float32)
        dq, stacked = lax.scan(add_span, zeros, jnp.arange(0, seen.shape[2], blocks, dtype=jnp.int32))
        found = {"dq": dq} | {name: jnp.concatenate(list(x), 2) for name, x in stacked.items()}
    ds = found["ds"][:, :, :kv_length, :length] if for_bias else None
    dq = found["dq"][..., :length]
    dk = found["dk"][:, :, :kv_length]
    dv = found["dv"][:, :, :kv_length]
    return dq * rules.scale, dk * rules.scale, dv, ds


def _span(
    rules: Rules,
    arrays: tuple[Any, ...],
    marks: Marks,
    incoming: dict[str, Array],
    sizes: tuple[int, int, int],
    listed: steps.Steps,
    first: Any,
    *,
    for_bias: bool,
) -> dict[str, Array]:
    q, _, v, bias = arrays
    queries, keys, blocks = sizes
    batch, heads, width, length = q.shape
    kv_heads, kv_length, v_width = v.shape[1:]
    group = heads // kv_heads
    exponent = LOG2E * rules.unit(biased=bias is not None)

    def place(row: Any, kv_head: Any, member: Any, step: Any, words: Any, *_: Any) -> Any:
        return row, kv_head * group + member, *steps.read(words, listed.stride, row, step)[:2]

    def kernel(refs: Refs) -> None:
        i, j, flags = steps.read(refs.words, listed.stride, pl.program_id(0), pl.program_id(3))

        @pl.when((pl.program_id(2) == 0) & (pl.program_id(3) == 0))
        def _() -> None:
            clear(refs.dk)
            clear(refs.dv)

        @pl.when(flags & (steps.FIRST | steps.WORKS) == steps.FIRST)
        def _() -> None:
            for ref in (refs.dq, *[refs.ds] * for_bias):
                clear(ref)

        @pl.when(flags & steps.WORKS != 0)
        def _() -> None:
            own = pl.ds(pl.multiple_of((j - refs.first[0]) * keys, keys), keys)
            shift, mean, factor = (refs.statistics[at : at + 1] for at in range(3))
            scores, capped = pairs.scores(dot(refs.k[...], refs.q[...]), refs, rules, i, j, kv_length)
            slopes = pairs.dropped(dot(refs.v[...], refs.dy[...]), refs, rules, j)
            weights = pairs.power(scores - shift, exponent)
            weights = weights if bias is None else weights * factor
            ds = weights * (slopes - mean)
            if for_bias:
                refs.ds[...] = ds
            ds = (ds if capped is None else ds * (1 - capped * capped)).astype(q.dtype)
            refs.dv[own] += dot(pairs.dropped(weights, refs, rules, j).astype(q.dtype), refs.dy[...], (1, 1))
            refs.dq[...] = jnp.where(flags & steps.FIRST != 0, 0.0, refs.dq[...]) + dot(refs.k[...], ds, (0, 0))
            refs.dk[own] += dot(ds, refs.q[...], (1, 1))

    def whole_span(size: int) -> Any:
        shape = batch, kv_heads, blocks * keys, size
        spec = pl.BlockSpec((None, None, *shape[2:]), lambda row, kv_head, *_: (row, kv_head, 0, 0))
        return jax.ShapeDtypeStruct(shape, jnp.float32), spec

    def pair_index(*at: Any) -> Any:
        row, head, i, j = place(*at)
        return row, head, j - at[-1][0], i

    shape = (batch, heads, width, rounded_up(length, queries))
    ds = None
    if for_bias:
        zeros = jnp.zeros((batch, heads, blocks * keys, shape[3]), jnp.float32)
        ds = zeros, pl.BlockSpec((None, None, keys, queries), pair_index)
    by_query = {name: pairs.of_queries(x, queries, place) for name, x in incoming.items()}
    dq = jax.ShapeDtypeStruct(shape, jnp.float32), pairs.query_blocks(shape, queries, place)
    return launch(
        kernel,
        "attention_backward",
        parallel=(batch, kv_heads),
        in_order=(group, listed.longest),
        scalars={"words": listed.words, "offset": marks.offset, "first": jnp.full(1, first, jnp.int32)},
        inputs=pairs.shared_inputs(arrays, marks, queries, keys, place) | by_query,
        outputs={"dq": dq, "dk": whole_span(width), "dv": whole_span(v_width), "ds": ds},
        scratch={},
        operations=(2 - rules.causal) * batch * heads * length * blocks * keys * (3 * width + 2 * v_width),
    )
