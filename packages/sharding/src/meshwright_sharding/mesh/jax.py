"""Lays a mesh over JAX's devices, following the links between them."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.modules.jax import per_device_axes
from meshwright.runtime.run import active
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.specs import Spec


def build(mesh: Mesh, devices: Sequence[Any] | None) -> jax.sharding.Mesh:
    if devices is None:
        run = active.run
        platform = run.device.platform if run and run.framework == "jax" else None
        devices = jax.devices(platform)
    if len(devices) != mesh.devices:
        raise UsageError(f"This mesh is for {mesh.devices} devices, and JAX has {len(devices)}. Change its sizes.")
    granule_key = "process_index" if mesh.process_is_granule else "slice_index"
    granules = len({getattr(device, granule_key, 0) for device in devices})
    inner = list(mesh.within_granule(granules).values())
    if granules > 1 and mesh.contiguous_submeshes:
        raise UsageError("sharding.contiguous_submeshes applies to one slice only. Remove the key.")
    try:
        grid = _device_grid(mesh, devices, inner, granules)
    except (NotImplementedError, ValueError) as error:
        raise UsageError(
            f"The mesh {mesh} does not follow these devices' links ({summary(error)}). "
            "Change its sizes, or set sharding.allow_split_physical_axes = true."
        ) from error
    return jax.sharding.Mesh(grid, tuple(mesh.sizes), axis_types=(jax.sharding.AxisType.Auto,) * len(inner))


def _device_grid(mesh: Mesh, devices: Sequence[Any], inner: list[int], granules: int) -> Any:
    if granules == 1:
        return mesh_utils.create_device_mesh(
            inner,
            devices,
            contiguous_submeshes=mesh.contiguous_submeshes,
            allow_split_physical_axes=mesh.allow_split_physical_axes,
        )
    outer = [size // within for size, within in zip(mesh.sizes.values(), inner, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        inner,
        outer,
        devices,
        process_is_granule=mesh.process_is_granule,
        should_sort_granules_by_key=mesh.sort_granules,
        allow_split_physical_axes=mesh.allow_split_physical_axes,
    )


def named_sharding(mesh: jax.sharding.Mesh, spec: Spec) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, _partition_spec(spec))


def in_shard_map() -> bool:
    """Whether this code runs inside a `shard_map`, where arrays are one device's already."""
    return bool(per_device_axes())


def in_stage() -> bool:
    """Whether this code runs inside a pipeline, where arrays are one stage's."""
    return "pp" in jax.sharding.get_abstract_mesh().manual_axes


def jit_shard_map(mesh: jax.sharding.Mesh, function: Any, in_specs: tuple[Any, ...], out_specs: tuple[Any, ...]) -> Any:
    """`shard_map`, compiled, with a spec or a list of specs for each input and output."""
    over: Any = {"axis_names": set(mesh.axis_names) - {"pp"}} if in_stage() else {"mesh": mesh}
    # check_vma would ask every kernel's loops to declare what varies by device.
    mapped = jax.shard_map(
        function, in_specs=_partition_specs(in_specs), out_specs=_partition_specs(out_specs), check_vma=False, **over
    )
    return jax.jit(mapped)


def _partition_spec(spec: Spec) -> jax.P:
    return jax.P(*(axes or None for axes in spec))


def _partition_specs(specs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [_partition_spec(spec) for spec in entry] if isinstance(entry, list) else _partition_spec(entry)
        for entry in specs
    )
