"""The ops of hybrid models in JAX, inside `shard_map`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from meshwright_sharding.collectives.jax import JaxGroup
from meshwright_sharding.mesh.jax import jit_shard_map
from meshwright_sharding.specs import shard_count
from meshwright_sharding.strategies.sequence.recurrent import convolve_across_shards

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun


def gated_delta_rule(run: "JaxMeshRun", on_shard: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Where the key heads are too few for the devices along the length too, each of those computes the same."""
    q = arrays[0]
    batch, length, heads = run.spec_for(q.shape[:3], "batch", "length", "heads")
    if q.shape[2] % shard_count(heads + length, run.mesh.sizes) == 0:
        heads += length
    tokens = (batch, (), heads)
    state = (batch, heads)
    in_specs = (tokens, tokens, tokens, tokens, tokens, (batch,), state)
    return jit_shard_map(run.jax_mesh, partial(on_shard, **options), in_specs, (tokens, state))(*arrays)


def short_convolution(run: "JaxMeshRun", on_shard: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    spec = run.spec_for(arrays[0].shape, "batch", "length", "mlp")
    batch, length, channels = spec
    group = JaxGroup(length, shard_count(length, run.mesh.sizes))

    def body(*shards: Any) -> Any:
        if not length:
            return (on_shard(*shards, **options),)
        return (convolve_across_shards(group.all_gather, group.rank, on_shard, *shards, **options),)

    (output,) = jit_shard_map(run.jax_mesh, body, (spec, (channels,), (channels,), (batch, length)), (spec,))(*arrays)
    return output


#: By the op's name.
RECURRENT_OPS: dict[str, Callable[..., Any]] = {
    "gated_delta_rule": gated_delta_rule,
    "short_convolution": short_convolution,
}
