"""Reads Flax's sharding annotations, and turns each into a sharding on the run's devices."""

from typing import TYPE_CHECKING, Any

import jax

from meshwright import UsageError
from meshwright.modules.jax import annotated_spec, is_sharded, variables
from meshwright_sharding.logical_axes import is_known_axis
from meshwright_sharding.mesh.jax import named_sharding
from meshwright_sharding.specs import Spec, as_spec, axes_in, even_spec, with_ndim

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun


def annotated_specs(model: Any) -> dict[str, Spec]:
    specs = {}
    for path, owner, key in variables(model):
        variable = vars(owner)[key]
        annotation = annotated_spec(variable)
        if annotation is None:
            continue
        spec = as_spec(annotation)
        shape = variable.get_value().shape
        if any(spec[len(shape) :]):
            raise UsageError(
                f"{path} has shape {shape}, but is annotated with {tuple(annotation)}. Give it fewer axes."
            )
        specs[path] = with_ndim(spec, len(shape))
    return specs


def annotated_sharding(run: "JaxMeshRun", path: str, value: Any, spec: Spec) -> jax.NamedSharding:
    """An annotated parameter's sharding: on the run's mesh, or on the user's own if it names other axes."""
    sizes = run.mesh.sizes
    unknown = [axis for axis in axes_in(spec) if axis not in sizes and not is_known_axis(axis)]
    if not unknown:
        if run.options.zero and "dp" not in axes_in(spec):
            spec = tuple(tuple("dp" if axis == "fsdp" else axis for axis in axes) for axes in spec)
        resolved = run.axes.resolve(spec, sizes)
        return named_sharding(run.jax_mesh, even_spec(value.shape, resolved, sizes))
    if is_sharded(value) and list(value.sharding.mesh.devices.flat) == list(run.jax_mesh.devices.flat):
        sharding: jax.NamedSharding = value.sharding
        return sharding
    raise UsageError(
        f"{path} is annotated with the axis {unknown[0]!r}, but lies on no mesh of this run's devices that has it. "
        f"Name one of {', '.join(sizes)}, or map it to one with Flax's sharding_rules."
    )
