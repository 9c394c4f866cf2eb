"""The vocabulary-parallel cross-entropy in JAX."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jax import Array, lax

from meshwright_sharding.mesh.jax import jit_shard_map
from meshwright_sharding.specs import axes_in, dividing_axes
from meshwright_sharding.strategies.tensor import merge_vocabulary_shards

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun


def linear_cross_entropy(
    run: "JaxMeshRun", on_shard: Callable[..., Any], x: Array, weight: Array, targets: Array, bias: Any, **options: Any
) -> Any:
    sizes = run.mesh.sizes
    tokens = run.spec_for(targets.shape, "batch", "length")
    (vocab_axes,) = run.axes.resolve(["vocab"], sizes)
    free_axes = tuple(axis for axis in vocab_axes if axis not in axes_in(tokens))
    vocab = dividing_axes(free_axes, weight.shape[0], sizes)
    left_over = tuple(axis for axis in free_axes if axis not in vocab)
    if left_over and tokens:  # These devices cannot split the vocabulary evenly, so they split the tokens.
        tokens = (*tokens[:-1], dividing_axes(tokens[-1] + left_over, targets.shape[-1], sizes))

    def body(x: Array, weight: Array, targets: Array, bias: Any) -> Any:
        first_id = lax.axis_index(vocab) * weight.shape[0] if vocab else 0
        return tuple(y[None] for y in on_shard(x, weight, targets - first_id, bias, **options))

    in_specs = ((*tokens, ()), (vocab, ()), tokens, (vocab,))
    out_spec = (vocab, *tokens)
    mapped = jit_shard_map(run.jax_mesh, body, in_specs, (out_spec, out_spec))
    return merge_vocabulary_shards(*mapped(x, weight, targets, bias))
