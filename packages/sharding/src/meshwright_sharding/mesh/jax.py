"""Lays a mesh over JAX's devices, following the links between them."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.runtime.run import active
from meshwright_sharding.mesh import Mesh


def build(mesh: Mesh, devices: Sequence[Any] | None) -> jax.sharding.Mesh:
    if devices is None:
        devices = jax.devices(active.run.device.platform if active.run and active.run.framework == "jax" else None)
    if len(devices) != mesh.devices:
        raise UsageError(f"This mesh is for {mesh.devices} devices, and JAX has {len(devices)}. Change its sizes.")
    key = "process_index" if mesh.process_is_granule else "slice_index"
    granules = len({getattr(device, key, 0) for device in devices})
    inner = list(mesh.within_granule(granules).values())
    split = mesh.allow_split_physical_axes
    if granules > 1 and mesh.contiguous_submeshes:
        raise UsageError("sharding.contiguous_submeshes applies to one slice only. Remove the key.")
    try:
        if granules == 1:
            grid = mesh_utils.create_device_mesh(
                inner, devices, contiguous_submeshes=mesh.contiguous_submeshes, allow_split_physical_axes=split
            )
        else:
            grid = mesh_utils.create_hybrid_device_mesh(
                inner,
                [size // within for size, within in zip(mesh.sizes.values(), inner, strict=True)],
                devices,
                process_is_granule=mesh.process_is_granule,
                should_sort_granules_by_key=mesh.sort_granules,
                allow_split_physical_axes=split,
            )
    except (NotImplementedError, ValueError) as error:
        raise UsageError(
            f"The mesh {mesh} does not follow these devices' links ({summary(error)}). "
            "Change its sizes, or set sharding.allow_split_physical_axes = true."
        ) from error
    return jax.sharding.Mesh(grid, tuple(mesh.sizes), axis_types=(jax.sharding.AxisType.Auto,) * len(inner))


def named(mesh: jax.sharding.Mesh, spec: Any) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, partition(spec))


def partition(spec: Any) -> jax.P:
    return jax.P(*(axes or None for axes in spec))


def is_per_shard() -> bool:
    """Whether this code runs inside a `shard_map`, where arrays are one device's already."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def over_shards(mesh: jax.sharding.Mesh, function: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
    """`shard_map`, compiled, with a spec or a list of specs for each input and output."""
    ins, outs = (
        tuple(list(map(partition, item)) if isinstance(item, list) else partition(item) for item in specs)
        for specs in (inputs, outputs)
    )
    # The check would ask every kernel's loops to declare what varies by device.
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False))
