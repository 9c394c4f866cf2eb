"""The attention op on a mesh in JAX: per shard of rows and heads, and across the shards of the length."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from meshwright_sharding.collectives.jax import JaxGroup
from meshwright_sharding.mesh.jax import over_shards
from meshwright_sharding.specs import axes_in, ways
from meshwright_sharding.strategies.sequence import attend, is_self_attention
from meshwright_sharding.strategies.sequence.ring import reseed


def attention(run: Any, on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any) -> Any:
    batch, length, heads = run.fit((*q.shape[:2], math.gcd(q.shape[2], k.shape[2])), "batch", "length", "heads")
    length = length if is_self_attention(q, k, arguments) else ()
    spec = (batch, length, heads)
    group = JaxGroup(length, ways(length, run.mesh.sizes))
    specs: dict[str, Any] = {
        "segment_ids": (batch, length),
        "kv_segment_ids": (batch, length),
        "q_offset": (),
        "seed": (),
    }
    for name in ("mask", "bias"):
        if (x := arguments[name]) is not None:
            specs[name] = (batch * (x.shape[0] > 1), heads * (x.shape[1] > 1))
    names = [name for name in specs if arguments[name] is not None]

    def body(q: Array, k: Array, v: Array, arrays: list[Array]) -> Any:
        given = arguments | dict(zip(names, arrays, strict=True))
        if axes_in(spec):
            given["seed"] = reseed(given["seed"], lax.axis_index(axes_in(spec)))
        if length:
            return attend(group, run.options.sp_method, on_shard, q, k, v, **given), None
        output, lse = on_shard(q, k, v, **given)
        return output, lse if arguments["return_lse"] else None

    function = over_shards(run.devices, body, (spec, spec, spec, [specs[name] for name in names]), (spec, spec))
    return function(q, k, v, [jnp.asarray(arguments[name]) for name in names])
