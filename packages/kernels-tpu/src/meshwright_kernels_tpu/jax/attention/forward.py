"""The forward pass: an online softmax over each block of queries' visible keys."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from meshwright_kernels_tpu.blocks import rounded_up
from meshwright_kernels_tpu.jax.attention import pairs, steps
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, Marks, Rules
from meshwright_kernels_tpu.jax.launching import Refs, clear, dot, generation, iota, launch


def forward(rules: Rules, arrays: tuple[Any, ...], marks: Marks, queries: int, keys: int) -> tuple[Array, ...]:
    """The output, and each query's highest score and sum of weights, (batch, heads, 1, queries)."""
    q, _, v, bias = arrays
    batch, heads, width, length = q.shape
    kv_length, v_width = v.shape[2:]
    words, stride, longest = steps.steps_of(steps.visible_blocks(rules, marks, (length, kv_length), queries, keys))
    exponent = LOG2E * rules.unit(biased=bias is not None)
    # The matrix unit works in order. With the scores of some parts ordered ahead, it need not wait for a softmax.
    # Each part rescales the sums, which v4's vector unit can afford less often.
    part_keys, ahead = (256, 1) if generation(q) == 4 else (128, 2)

    def place(row: Any, head: Any, step: Any, words: Any, offset: Any) -> Any:
        return row, head, *steps.read(words, stride, row, step)[:2]

    def add(refs: Refs, i: Array, j: Array, products: Array) -> None:
        scores, _ = pairs.scores(products, refs, rules, i, j, kv_length)
        peak = jnp.maximum(refs.statistics[:1], scores.max(0, keepdims=True))
        shift = jnp.where(peak == -jnp.inf, 0.0, peak)
        weights, fading = (pairs.power(x - shift, exponent) for x in (scores, refs.statistics[:1]))
        refs.statistics[:1], refs.statistics[1:] = peak, fading * refs.statistics[1:] + weights.sum(0, keepdims=True)
        weights = pairs.dropped(weights, refs, rules, j).astype(v.dtype)
        refs.sums[...] = fading * refs.sums[...] + dot(refs.v[...], weights, (0, 0))

    def kernel(refs: Refs) -> None:
        i, j, flags = steps.read(refs.words, stride, pl.program_id(0), pl.program_id(2))

        @pl.when(flags & steps.FIRST != 0)
        def _() -> None:
            refs.statistics[...] = jnp.where(iota((2, queries), 0) == 0, -jnp.inf, 0.0)
            clear(refs.sums)

        @pl.when(flags & steps.WORKS != 0)
        def _() -> None:
            waiting = []
            for part, index in pairs.parts(refs, j, part_keys):
                waiting.append((part, i, index, dot(part.k[...], part.q[...])))
                if len(waiting) > ahead:
                    add(*waiting.pop(0))
            for each in waiting:
                add(*each)

        @pl.when(flags & steps.LAST != 0)
        def _() -> None:
            total = refs.statistics[1:]
            refs.output[...] = (refs.sums[...] * jnp.where(total == 0, 0.0, 1 / total)).astype(q.dtype)

    def result(rows: int, dtype: Any) -> Any:
        shape = batch, heads, rows, rounded_up(length, queries)
        return jax.ShapeDtypeStruct(shape, dtype), pairs.query_blocks(shape, queries, place)

    found = launch(
        kernel,
        "attention_forward",
        parallel=(batch, heads),
        in_order=(longest,),
        scalars={"words": words, "offset": marks.offset},
        inputs=pairs.shared_inputs(arrays, marks, queries, keys, place),
        outputs={"output": result(v_width, q.dtype), "statistics": result(2, jnp.float32)},
        scratch={"sums": (v_width, queries)},
        operations=(2 - rules.causal) * batch * heads * length * kv_length * (width + v_width),
    )
    return found["output"][..., :length], *jnp.split(found["statistics"][..., :length], 2, 2)
