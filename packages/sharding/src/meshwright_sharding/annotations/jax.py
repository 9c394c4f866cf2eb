"""Reads Flax's annotations, and gives each its sharding in a run."""

from typing import Any

import jax

from meshwright import UsageError
from meshwright.modules.jax import is_sharded, own_spec, variables
from meshwright_sharding.logical_axes import is_known
from meshwright_sharding.mesh.jax import named
from meshwright_sharding.specs import Spec, as_spec, axes_in, evened


def annotated_specs(model: Any) -> dict[str, Spec]:
    specs = {}
    for path, owner, key in variables(model):
        holder = vars(owner)[key]
        if (given := own_spec(holder)) is None:
            continue
        spec = as_spec(given)
        shape = holder.get_value().shape
        if any(spec[len(shape) :]):
            raise UsageError(f"{path} has shape {shape}, but is annotated with {tuple(given)}. Give it fewer axes.")
        specs[path] = (*spec, *[()] * len(shape))[: len(shape)]
    return specs


def own_sharding(run: Any, path: str, value: Any, spec: Spec) -> jax.NamedSharding:
    """Where an annotated parameter lies: on the run's mesh, or on its user's if it names other axes."""
    sizes = run.mesh.sizes
    strange = [axis for axis in axes_in(spec) if axis not in sizes and not is_known(axis)]
    if not strange:
        if run.options.zero and "dp" not in axes_in(spec):
            spec = tuple(tuple("dp" if axis == "fsdp" else axis for axis in axes) for axes in spec)
        return named(run.devices, evened(value.shape, run.axes.resolve(spec, sizes), sizes))
    if is_sharded(value) and list(value.sharding.mesh.devices.flat) == list(run.devices.devices.flat):
        sharding: jax.NamedSharding = value.sharding
        return sharding
    raise UsageError(
        f"{path} is annotated with the axis {strange[0]!r}, but lies on no mesh of this run's devices that has it. "
        f"Name one of {', '.join(sizes)}, or map it to one with Flax's sharding_rules."
    )
