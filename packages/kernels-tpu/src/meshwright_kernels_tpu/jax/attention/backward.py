"""The backward pass, in one kernel: a span of keys has its gradients in VMEM while all its queries pass by."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from meshwright_kernels_tpu.blocks import LANES, ceil_div, rounded_up
from meshwright_kernels_tpu.jax.attention import pairs, steps
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, MaskInputs, ScoreRules
from meshwright_kernels_tpu.jax.launching import Refs, clear, dot, launch, padded


def backward(
    rules: ScoreRules,
    arrays: tuple[Any, ...],
    mask_inputs: MaskInputs,
    per_query: dict[str, Array],
    queries: int,
    keys: int,
    *,
    budget: int,
    trains_bias: bool,
) -> tuple[Any, ...]:
    """The gradients of q, k, v and the scores, in f32. `budget` bytes may hold those of keys and values.

    `per_query` has `grad_output`, and each query's three `statistics`: the shift that turns its scores into weights,
    the mean of their gradients (delta), and with a bias the factor that turns them into probabilities.
    """
    q, k, v, _ = arrays
    length = q.shape[3]
    kv_length = k.shape[2]
    visible = steps.visible_blocks(rules, mask_inputs, (length, kv_length), queries, keys)
    # Two buffers of f32 for each.
    block_bytes = 8 * keys * sum(rounded_up(x.shape[3], LANES) for x in (k, v))
    spans = ceil_div(visible.shape[2], max(1, budget // block_bytes))
    blocks = ceil_div(visible.shape[2], spans)
    visible = padded(visible, blocks)

    def one_span(first: Any) -> dict[str, Array]:
        step_list = steps.list_steps(lax.dynamic_slice_in_dim(visible, first, blocks, 2), first)
        return _span(
            rules, arrays, mask_inputs, per_query, (queries, keys, blocks), step_list, first, trains_bias=trains_bias
        )

    def add_span(dq: Array, first: Array) -> tuple[Array, dict[str, Array]]:
        gradients = one_span(first)
        return dq + gradients.pop("dq"), gradients

    if visible.shape[2] == blocks:
        gradients = one_span(0)
    else:
        zeros = jnp.zeros_like(padded(q, queries), jnp.float32)
        dq, stacked = lax.scan(add_span, zeros, jnp.arange(0, visible.shape[2], blocks, dtype=jnp.int32))
        gradients = {"dq": dq} | {name: jnp.concatenate(list(x), 2) for name, x in stacked.items()}
    ds = gradients["ds"][:, :, :kv_length, :length] if trains_bias else None
    dq = gradients["dq"][..., :length]
    dk = gradients["dk"][:, :, :kv_length]
    dv = gradients["dv"][:, :, :kv_length]
    return dq * rules.scale, dk * rules.scale, dv, ds


def _span(
    rules: ScoreRules,
    arrays: tuple[Any, ...],
    mask_inputs: MaskInputs,
    per_query: dict[str, Array],
    sizes: tuple[int, int, int],
    step_list: steps.Steps,
    first: Any,
    *,
    trains_bias: bool,
) -> dict[str, Array]:
    """The gradients from one span of key blocks, which begins at the block `first`."""
    q, _, v, bias = arrays
    queries, keys, blocks = sizes
    batch, heads, width, length = q.shape
    kv_heads, kv_length, v_width = v.shape[1:]
    group = heads // kv_heads
    exponent = LOG2E * rules.unit(biased=bias is not None)

    def place(row: Any, kv_head: Any, member: Any, step: Any, words: Any, *_: Any) -> Any:
        return row, kv_head * group + member, *steps.read(words, step_list.stride, row, step)[:2]

    def kernel(refs: Refs) -> None:
        i, j, flags = steps.read(refs.words, step_list.stride, pl.program_id(0), pl.program_id(3))

        @pl.when((pl.program_id(2) == 0) & (pl.program_id(3) == 0))
        def _() -> None:
            clear(refs.dk)
            clear(refs.dv)

        @pl.when(flags & (steps.FIRST | steps.ACTIVE) == steps.FIRST)
        def _() -> None:
            clear(refs.dq)
            if trains_bias:
                clear(refs.ds)

        @pl.when(flags & steps.ACTIVE != 0)
        def _() -> None:
            span_keys = pl.ds(pl.multiple_of((j - refs.first[0]) * keys, keys), keys)
            shift, delta, factor = (refs.statistics[row : row + 1] for row in range(3))
            scores, capped = pairs.masked_scores(dot(refs.k[...], refs.q[...]), refs, rules, i, j, kv_length)
            d_probs = pairs.apply_dropout(dot(refs.v[...], refs.grad_output[...]), refs, rules, j)
            probs = pairs.scaled_exp2(scores - shift, exponent)
            if bias is not None:
                probs = probs * factor
            ds = probs * (d_probs - delta)
            if trains_bias:
                refs.ds[...] = ds
            if capped is not None:
                ds = ds * (1 - capped * capped)
            ds = ds.astype(q.dtype)
            refs.dv[span_keys] += dot(
                pairs.apply_dropout(probs, refs, rules, j).astype(q.dtype), refs.grad_output[...], (1, 1)
            )
            refs.dq[...] = jnp.where(flags & steps.FIRST != 0, 0.0, refs.dq[...]) + dot(refs.k[...], ds, (0, 0))
            refs.dk[span_keys] += dot(ds, refs.q[...], (1, 1))

    def whole_span(size: int) -> Any:
        shape = batch, kv_heads, blocks * keys, size
        spec = pl.BlockSpec((None, None, *shape[2:]), lambda row, kv_head, *_: (row, kv_head, 0, 0))
        return jax.ShapeDtypeStruct(shape, jnp.float32), spec

    def pair_index(*indices: Any) -> Any:
        row, head, i, j = place(*indices)
        first_ref = indices[-1]
        return row, head, j - first_ref[0], i

    shape = (batch, heads, width, rounded_up(length, queries))
    ds = None
    if trains_bias:
        zeros = jnp.zeros((batch, heads, blocks * keys, shape[3]), jnp.float32)
        ds = zeros, pl.BlockSpec((None, None, keys, queries), pair_index)
    query_inputs = {name: pairs.query_input(x, queries, place) for name, x in per_query.items()}
    dq = jax.ShapeDtypeStruct(shape, jnp.float32), pairs.query_blocks(shape, queries, place)
    flops_per_term = 1 if rules.causal else 2  # A causal mask hides half of the pairs.
    return launch(
        kernel,
        "attention_backward",
        parallel=(batch, kv_heads),
        in_order=(group, step_list.longest),
        scalars={"words": step_list.words, "offset": mask_inputs.offset, "first": jnp.full(1, first, jnp.int32)},
        inputs=pairs.shared_inputs(arrays, mask_inputs, queries, keys, place) | query_inputs,
        outputs={"dq": dq, "dk": whole_span(width), "dv": whole_span(v_width), "ds": ds},
        scratch={},
        operations=flops_per_term * batch * heads * length * blocks * keys * (3 * width + 2 * v_width),
    )
