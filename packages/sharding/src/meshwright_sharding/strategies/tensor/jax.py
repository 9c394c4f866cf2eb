"""The vocabulary-parallel loss in JAX."""

from collections.abc import Callable
from typing import Any

from jax import Array, lax

from meshwright_sharding.mesh.jax import over_shards
from meshwright_sharding.specs import axes_in, dividing
from meshwright_sharding.strategies.tensor import join_vocabulary


def linear_cross_entropy(
    run: Any, on_shard: Callable[..., Any], x: Array, weight: Array, targets: Array, bias: Any, **options: Any
) -> Any:
    tokens = run.fit(targets.shape, "batch", "length")
    sizes = run.mesh.sizes
    wanted = tuple(axis for axis in run.axes.resolve(["vocab"], sizes)[0] if axis not in axes_in(tokens))
    vocab = dividing(wanted, weight.shape[0], sizes)
    if vocab != wanted and tokens:  # The devices cannot share the vocabulary evenly, so they share the tokens.
        rest = tuple(axis for axis in wanted if axis not in vocab)
        tokens = (*tokens[:-1], dividing(tokens[-1] + rest, targets.shape[-1], sizes))

    def body(x: Array, weight: Array, targets: Array, bias: Any) -> Any:
        start = lax.axis_index(vocab) * weight.shape[0] if vocab else 0
        return tuple(y[None] for y in on_shard(x, weight, targets - start, bias, **options))

    parts = over_shards(run.devices, body, ((*tokens, ()), (vocab, ()), tokens, (vocab,)), ((vocab, *tokens),) * 2)
    return join_vocabulary(*parts(x, weight, targets, bias))
