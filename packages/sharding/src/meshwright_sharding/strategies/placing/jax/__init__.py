"""Placement in JAX: parameters become global arrays, and linear and expert layers run inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import multihost_utils

from meshwright.linear import LinearLayout
from meshwright.modules import join, layout_of, submodule
from meshwright.modules.jax import Frozen, is_abstract, is_key, is_sharded, variable, wrap_call
from meshwright_sharding.annotations.jax import annotated_sharding
from meshwright_sharding.mesh.jax import named_sharding
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.jax.per_shard import (
    LAYER_SHARDING,
    LayerSharding,
    call_experts,
    call_linear,
)
from meshwright_sharding.trees.jax import distribute


def check(job: Job) -> None:
    _annotated_shardings(job)  # It refuses an annotation that fits no mesh.


def place(job: Job) -> None:
    annotated = _annotated_shardings(job)
    _distribute_state(job, annotated)
    on_other_meshes = [path for path, sharding in annotated.items() if sharding.mesh != job.jax_run.jax_mesh]
    for path, (tp_dim, wrapper) in _layer_wrappers(job).items():
        layer = submodule(job.model, path)
        prefix = f"{path}." if path else ""
        layout = layout_of(layer)
        runs_users_code = layout is not None and (layout.has_custom_matmul or layout.has_builtin_lora)
        if runs_users_code or any(name.startswith(prefix) for name in on_other_meshes):
            continue  # The user's own code must see whole arrays, so XLA partitions it.
        if LAYER_SHARDING.get(layer) is not None:  # A shared layer comes twice.
            continue
        specs = tuple((name.removeprefix(prefix), spec) for name, spec in job.specs.items() if name.startswith(prefix))
        LAYER_SHARDING.set(layer, LayerSharding(job.jax_run, specs, tp_dim, _feature_ndims(layout)))
        wrap_call(layer, wrapper)


def _annotated_shardings(job: Job) -> dict[str, jax.NamedSharding]:
    return {
        path: annotated_sharding(job.jax_run, path, variable(job.model, path).get_value(), spec)
        for path, spec in job.inventory.annotated.items()
    }


def _distribute_state(job: Job, annotated: dict[str, jax.NamedSharding]) -> None:
    """Shard the parameters, and replicate all other variables."""
    run = job.jax_run
    for path, spec in job.specs.items():
        parameter = variable(job.model, path)
        sharding = annotated.get(path) or named_sharding(run.jax_mesh, spec)
        parameter.set_value(distribute(_from_rank_zero(parameter.get_value()), sharding))
    others = nnx.state(job.model, nnx.Not(nnx.Any(nnx.Param, Frozen)))
    nnx.update(job.model, jax.tree.map(lambda x: distribute(_from_rank_zero(x), run.replicated()), others))


def _layer_wrappers(job: Job) -> dict[str, tuple[int | None, Callable[..., Any]]]:
    """By path, the dimension that tp splits and the wrapper. An expert layer is wrapped in place of its own layers."""
    wrappers: dict[str, tuple[int | None, Callable[..., Any]]] = {
        path: (placed.tp_dim, call_linear) for path, placed in job.placement.layers.items()
    }
    for path, names in job.inventory.experts.items():
        for name in names:
            del wrappers[join(path, name)]
        down = job.placement.layers[join(path, names[-1])]
        wrappers[path] = (down.tp_dim, call_experts)
    return wrappers


def _feature_ndims(layout: LinearLayout | None) -> tuple[int, int]:
    if layout is None:
        return 1, 1
    outputs, inputs = layout.feature_shapes
    return len(outputs), len(inputs)


def _from_rank_zero(value: Any) -> Any:
    if jax.process_count() == 1 or is_abstract(value) or is_sharded(value):
        return value
    value = jnp.asarray(value)
    if is_key(value):
        return jax.random.wrap_key_data(_from_rank_zero(jax.random.key_data(value)), impl=jax.random.key_impl(value))
    return multihost_utils.broadcast_one_to_all(value).astype(value.dtype)
