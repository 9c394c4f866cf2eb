"""The attention op on a mesh in JAX: per shard of the batch and the heads, and across the shards of the length."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from meshwright_sharding.collectives.jax import JaxGroup
from meshwright_sharding.mesh.jax import jit_shard_map
from meshwright_sharding.specs import Axes, Spec, axes_in, shard_count
from meshwright_sharding.strategies.sequence import attend_across_shards, is_plain_self_attention
from meshwright_sharding.strategies.sequence.ring import KEY_IDS, QUERY_IDS, reseed

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun


def attention(run: "JaxMeshRun", on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any) -> Any:
    common_heads = math.gcd(q.shape[2], k.shape[2])
    batch, length, heads = run.spec_for((*q.shape[:2], common_heads), "batch", "length", "heads")
    if not is_plain_self_attention(q, k, arguments):
        length = ()
    spec = (batch, length, heads)
    group = JaxGroup(length, shard_count(length, run.mesh.sizes))
    extra_specs = _specs_of_array_arguments(arguments, batch, length, heads)

    def body(q: Array, k: Array, v: Array, extras: list[Array]) -> Any:
        local_arguments = arguments | dict(zip(extra_specs, extras, strict=True))
        if axes_in(spec):
            local_arguments["seed"] = reseed(local_arguments["seed"], lax.axis_index(axes_in(spec)))
        if length:
            return attend_across_shards(group, run.options.sp_method, on_shard, q, k, v, **local_arguments), None
        output, lse = on_shard(q, k, v, **local_arguments)
        return output, (lse if arguments["return_lse"] else None)

    mapped = jit_shard_map(run.jax_mesh, body, (spec, spec, spec, list(extra_specs.values())), (spec, spec))
    return mapped(q, k, v, [jnp.asarray(arguments[name]) for name in extra_specs])


def _specs_of_array_arguments(arguments: dict[str, Any], batch: Axes, length: Axes, heads: Axes) -> dict[str, Spec]:
    """By name, for those that are given."""
    specs: dict[str, Spec] = dict.fromkeys((*QUERY_IDS, *KEY_IDS), (batch, length))
    specs |= {"q_offset": (), "seed": (), "sinks": (heads,)}
    for name in ("mask", "bias"):
        x = arguments[name]
        if x is not None:  # A dimension of size 1 is broadcast.
            specs[name] = (batch if x.shape[0] > 1 else (), heads if x.shape[1] > 1 else ())
    return {name: spec for name, spec in specs.items() if arguments.get(name) is not None}
