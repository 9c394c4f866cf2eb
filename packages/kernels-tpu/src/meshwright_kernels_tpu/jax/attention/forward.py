"""The forward pass: an online softmax over each block of queries' visible keys."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from meshwright_kernels_tpu.blocks import rounded_up
from meshwright_kernels_tpu.jax.attention import pairs, steps
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, MaskInputs, ScoreRules
from meshwright_kernels_tpu.jax.launching import Refs, clear, dot, generation, iota, launch


def forward(
    rules: ScoreRules, arrays: tuple[Any, ...], mask_inputs: MaskInputs, queries: int, keys: int
) -> tuple[Array, ...]:
    """The output, and each query's highest score and sum of weights, (batch, heads, 1, queries)."""
    q, _, v, bias = arrays
    batch, heads, width, length = q.shape
    kv_length, v_width = v.shape[2:]
    words, stride, longest = steps.list_steps(
        steps.visible_blocks(rules, mask_inputs, (length, kv_length), queries, keys)
    )
    exponent = LOG2E * rules.unit(biased=bias is not None)
    # The matrix unit works in order. With the scores of some parts ordered ahead, it need not wait for a softmax.
    # Each part rescales the sums, which v4's vector unit can afford less often.
    is_v4 = generation(q) == 4
    part_keys = 256 if is_v4 else 128
    lookahead = 1 if is_v4 else 2

    def place(row: Any, head: Any, step: Any, words: Any, offset: Any) -> Any:
        return row, head, *steps.read(words, stride, row, step)[:2]

    def accumulate(refs: Refs, i: Array, j: Array, raw_scores: Array) -> None:
        scores, _ = pairs.masked_scores(raw_scores, refs, rules, i, j, kv_length)
        new_max = jnp.maximum(refs.statistics[:1], scores.max(0, keepdims=True))
        shift = jnp.where(new_max == -jnp.inf, 0.0, new_max)
        weights, rescale = (pairs.scaled_exp2(x - shift, exponent) for x in (scores, refs.statistics[:1]))
        new_sum = rescale * refs.statistics[1:] + weights.sum(0, keepdims=True)
        refs.statistics[:1] = new_max
        refs.statistics[1:] = new_sum
        weights = pairs.apply_dropout(weights, refs, rules, j).astype(v.dtype)
        refs.sums[...] = rescale * refs.sums[...] + dot(refs.v[...], weights, (0, 0))

    def kernel(refs: Refs) -> None:
        i, j, flags = steps.read(refs.words, stride, pl.program_id(0), pl.program_id(2))

        @pl.when(flags & steps.FIRST != 0)
        def _() -> None:
            refs.statistics[...] = jnp.where(iota((2, queries), 0) == 0, -jnp.inf, 0.0)
            clear(refs.sums)

        @pl.when(flags & steps.ACTIVE != 0)
        def _() -> None:
            pending = []
            for part, index in pairs.parts(refs, j, part_keys):
                pending.append((part, i, index, dot(part.k[...], part.q[...])))
                if len(pending) > lookahead:
                    accumulate(*pending.pop(0))
            for arguments in pending:
                accumulate(*arguments)

        @pl.when(flags & steps.LAST != 0)
        def _() -> None:
            total = refs.statistics[1:]
            refs.output[...] = (refs.sums[...] * jnp.where(total == 0, 0.0, 1 / total)).astype(q.dtype)

    def output_spec(rows: int, dtype: Any) -> Any:
        shape = batch, heads, rows, rounded_up(length, queries)
        return jax.ShapeDtypeStruct(shape, dtype), pairs.query_blocks(shape, queries, place)

    flops_per_term = 1 if rules.causal else 2  # A causal mask hides half of the pairs.
    results = launch(
        kernel,
        "attention_forward",
        parallel=(batch, heads),
        in_order=(longest,),
        scalars={"words": words, "offset": mask_inputs.offset},
        inputs=pairs.shared_inputs(arrays, mask_inputs, queries, keys, place),
        outputs={"output": output_spec(v_width, q.dtype), "statistics": output_spec(2, jnp.float32)},
        scratch={"sums": (v_width, queries)},
        operations=flops_per_term * batch * heads * length * kv_length * (width + v_width),
    )
    output = results["output"][..., :length]
    row_max, row_sum = jnp.split(results["statistics"][..., :length], 2, 2)
    return output, row_max, row_sum
