"""Parameters become global arrays, and linear and expert layers run inside `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import multihost_utils

from meshwright.linear import LinearLayout
from meshwright.modules import join, layout_of, submodule
from meshwright.modules.jax import Frozen, is_abstract, is_key, is_sharded, variable, wrap_call
from meshwright_sharding.annotations.jax import own_sharding
from meshwright_sharding.mesh.jax import named
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.jax.per_shard import Shards, call_experts, call_linear
from meshwright_sharding.trees.jax import distribute


def place(job: Job) -> None:
    model = job.model
    run = job.run
    placement = job.placement
    own = own_shardings(job)
    for path, spec in job.specs.items():
        holder = variable(model, path)
        holder.set_value(distribute(_of_rank_0(holder.get_value()), own.get(path) or named(run.devices, spec)))
    rest = nnx.state(model, nnx.Not(nnx.Any(nnx.Param, Frozen)))
    nnx.update(model, jax.tree.map(lambda x: distribute(_of_rank_0(x), run.replicated()), rest))
    layers = {path: (placed.cut, call_linear) for path, placed in placement.layers.items()}
    for path, names in job.inventory.experts.items():
        cuts = [layers.pop(join(path, name))[0] for name in names]
        layers[path] = cuts[-1], call_experts
    for path, (cut, wrapper) in layers.items():
        module = submodule(model, path)
        prefix = f"{path}." if path else ""
        layout = layout_of(module)
        is_elsewhere = any(name.startswith(prefix) and sharding.mesh != run.devices for name, sharding in own.items())
        if is_elsewhere or (layout is not None and (layout.own_product or layout.own_adapter)):
            continue  # The user's own code must see whole arrays, so XLA partitions it.
        if not hasattr(module, "meshwright_shards"):  # A shared layer comes twice.
            specs = tuple(
                (name.removeprefix(prefix), spec) for name, spec in job.specs.items() if name.startswith(prefix)
            )
            module.meshwright_shards = Shards(run, specs, cut, (1, 1) if layout is None else _feature_axes(layout))
            wrap_call(module, wrapper)


def own_shardings(job: Job) -> dict[str, jax.NamedSharding]:
    """Those of the parameters that their user has annotated."""
    return {
        path: own_sharding(job.run, path, variable(job.model, path).get_value(), spec)
        for path, spec in job.inventory.annotated.items()
    }


def _feature_axes(layout: LinearLayout) -> tuple[int, int]:
    outputs, inputs = layout.feature_shapes
    return len(outputs), len(inputs)


def _of_rank_0(value: Any) -> Any:
    if jax.process_count() == 1 or is_abstract(value) or is_sharded(value):
        return value
    if is_key(value := jnp.asarray(value)):
        return jax.random.wrap_key_data(_of_rank_0(jax.random.key_data(value)), impl=jax.random.key_impl(value))
    return multihost_utils.broadcast_one_to_all(value).astype(value.dtype)
