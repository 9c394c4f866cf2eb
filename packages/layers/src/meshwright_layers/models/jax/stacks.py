"""Scans a decoder's layers, in a program whose size does not depend on its depth.

The layers are split into *spans*, in each of which a pattern repeats. The layers at one place of a span's pattern are
one *stack*, so a scan takes whole stacks, and never copies a slice of their weights.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright.arrays.jax import bf16_as_bits, bf16_from_bits, device_kind
from meshwright.arrays.stacks import layers_of_stacks
from meshwright.modules.jax.offloaded import is_offloaded, with_fetched
from meshwright.runtime.run import active
from meshwright_layers.models.jax.parts import LayerState, Tokens
from meshwright_layers.nn.chunks.jax import rng_advanced

#: The numbers of the layers in each stack of a span.
Span = tuple[range, ...]

_LONGEST_PATTERN = 12


def spans(kinds: Sequence[Hashable]) -> tuple[Span, ...]:
    """Split layers of these kinds into spans, with as few stacks as possible.

    >>> [[list(stack) for stack in span] for span in spans("ababacc")]
    [[[0, 2], [1, 3]], [[4]], [[5, 6]]]
    """
    depth = len(kinds)
    best_from: dict[int, tuple[Span, ...]] = {depth: ()}
    for start in reversed(range(depth)):
        candidates = []
        for period in range(1, _LONGEST_PATTERN + 1):
            # A pattern that comes once is a span for each of its layers.
            for stop in reversed(range(start + period * min(period, 2), depth + 1, period)):
                if kinds[start + period : stop] == kinds[start : stop - period]:
                    span = tuple(range(start + place, stop, period) for place in range(period))
                    candidates.append((span, *best_from[stop]))
        best_from[start] = min(candidates, key=lambda split: (sum(map(len, split)), -len(split[0]) * len(split[0][0])))
    return best_from[0]


def for_stages(all_spans: Sequence[Span], stages: int) -> tuple[Span, ...]:
    """Cut the periods that a pipeline's stages cannot share evenly off each span, into a span of their own.

    >>> [[list(stack) for stack in span] for span in for_stages(spans("aaaaa"), 2)]
    [[[0, 1, 2, 3]], [[4]]]
    """
    result = []
    for span in all_spans:
        shared = len(span[0]) // stages * stages
        for periods in (slice(shared), slice(shared, None)):
            if span[0][periods]:
                result.append(tuple(numbers[periods] for numbers in span))
    return tuple(result)


@dataclass(frozen=True)
class Pass:
    """How the layers are run.

    Attributes:
        tokens: What the layers are told of the tokens.
        layer_inputs: Each layer's own input, as (batch, length, layers, features), or None.
        recomputed: With gradient checkpointing, what wraps a layer's function.
        unroll: Whether the scans are unrolled.
    """

    tokens: Tokens
    layer_inputs: Array | None
    recomputed: Callable[..., Any] | None = None
    unroll: bool = False


def run_spans(
    all_spans: Sequence[Span], stacks: Sequence[Any], x: Array, caches: Sequence[Any] | None, run: Pass
) -> tuple[Array, list[Any], Array | None]:
    """The residual stream after all layers, each stack's cache, and the routers' summed totals."""
    caches = list(caches or [None] * len(stacks))
    totals = []
    first = 0
    for span in all_spans:
        own = slice(first, first + len(span))
        x, caches[own], outputs = _scan(span, stacks[own], x, caches[own], run)
        for stack, (routing_totals, shared, rng_counts) in zip(stacks[own], outputs, strict=True):
            if routing_totals is not None:
                totals.append(routing_totals.sum(0))
            if rng_counts is not None:
                nnx.update(stack, rng_counts)
            from_last_layer = jax.tree.map(lambda stacked: stacked[-1], shared)
            run = replace(run, tokens=replace(run.tokens, shared={**run.tokens.shared, **from_last_layer}))
        first = own.stop
    return x, caches, jnp.stack(totals).sum(0) if totals else None


def _scan(span: Span, stacks: Sequence[Any], x: Array, caches: list[Any], run: Pass) -> tuple[Array, list[Any], Any]:
    graphs, rng_counts, weights = zip(*(nnx.split(stack, nnx.RngCount, ...) for stack in stacks), strict=True)
    own_inputs = [_own_inputs(run.layer_inputs, numbers) for numbers in span]
    indices = None if caches[0] is None else jnp.arange(len(span[0]))
    mesh_run: Any = active.run
    is_pipelined = mesh_run is not None and mesh_run.stages > 1 and len(span[0]) % mesh_run.stages == 0
    if is_pipelined and indices is None:
        x, rng_counts = mesh_run.pipeline(partial(_stage, graphs, run), x, _arrays_of(run.tokens), weights, rng_counts)
        return x, caches, [(None, {}, counts) for counts in rng_counts]
    layers = _layer_functions(graphs, run)

    def one_period(carry: Any, inputs: Any) -> Any:
        x, stowed_caches = carry
        index, number, rng_counts, of_period, own_inputs = inputs
        if is_pipelined:  # In decoding, every device fetches each layer in its turn, as under FSDP.
            of_period = jax.tree.map(lambda stack: mesh_run.layer_of(stack, index), weights)
        stowed_caches = list(stowed_caches)
        outputs = []
        for place, layer in enumerate(layers):
            with _reading_in_place(of_period[place], weights[place], index):
                arguments = number, rng_counts[place], of_period[place], own_inputs[place]
                x, stowed_caches[place], output = layer(x, stowed_caches[place], index, *arguments)
            outputs.append(output)
        return (x, stowed_caches), outputs

    is_on_host = any(map(is_offloaded, jax.tree.leaves(weights, is_leaf=is_offloaded)))
    numbers = jnp.arange(len(span[0])) if is_on_host else None
    inputs = (indices, numbers, rng_counts, None if is_pipelined else weights, own_inputs)
    (x, stowed_caches), outputs = jax.lax.scan(one_period, (x, bf16_as_bits(caches)), inputs, unroll=run.unroll)
    return x, bf16_from_bits(stowed_caches), outputs


def _stage(graphs: Sequence[Any], run: Pass, x: Array, arrays: Any, weights: Any, rng_counts: Any) -> Any:
    """One stage's layers on one micro-batch, whose tokens have these `arrays`."""
    tables, by_name = arrays
    tokens = replace(run.tokens, rotations=dict(zip(run.tokens.rotations, tables, strict=True)), **by_name)
    layers = _layer_functions(graphs, replace(run, tokens=tokens))

    def one_period(x: Array, of_period: Any) -> Any:
        counts_after = []
        for layer, counts, layer_weights in zip(layers, *of_period, strict=True):
            x, _, (_, _, drawn_counts) = layer(x, None, None, None, counts, layer_weights, None)
            counts_after.append(counts if drawn_counts is None else drawn_counts)
        return x, tuple(counts_after)

    return jax.lax.scan(one_period, x, (rng_counts, weights))


def _arrays_of(tokens: Tokens) -> Any:
    names = ("positions", "segment_ids", "branch_ids", "forget_seed")
    return list(tokens.rotations.values()), {name: getattr(tokens, name) for name in names}


def _layer_functions(graphs: Sequence[Any], run: Pass) -> list[Callable[..., Any]]:
    layers: list[Callable[..., Any]] = [partial(_one_layer, graph, run.tokens) for graph in graphs]
    return layers if run.recomputed is None else list(map(run.recomputed, layers))


def _reading_in_place(weights: Any, stacks: Any, index: Array | None) -> AbstractContextManager[None]:
    """In decoding on one CPU, where `index` is known, a kernel may read a layer's weights in their stacks."""
    if index is None or device_kind(index) != "cpu" or (active.run is not None and active.run.mesh is not None):
        return nullcontext()
    return layers_of_stacks(jax.tree.leaves(weights), jax.tree.leaves(stacks), index)


def _one_layer(
    graph: Any,
    tokens: Tokens,
    x: Array,
    stowed_cache: Any,
    index: Any,
    number: Any,
    rng_counts: Any,
    weights: Any,
    own_input: Any,
) -> Any:
    """Its place in the stack is `index` in decoding, and `number` if its weights are offloaded."""
    if number is not None:
        x, weights = with_fetched(x, weights, number)
    layer = nnx.merge(graph, rng_counts, weights, copy=True)
    state = LayerState(bf16_from_bits(stowed_cache), index)
    x = layer(x, tokens, state, own_input)
    counts_after = nnx.state(layer, nnx.RngCount)
    drawn_counts = counts_after if rng_advanced(rng_counts, counts_after) else None
    return x, bf16_as_bits(state.cache), (state.routing_totals, state.shared, drawn_counts)


def _own_inputs(layer_inputs: Array | None, numbers: range) -> Array | None:
    if layer_inputs is None:
        return None
    return jnp.moveaxis(layer_inputs[:, :, numbers.start : numbers.stop : numbers.step], 2, 0)
