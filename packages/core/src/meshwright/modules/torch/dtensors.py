"""DTensors, handled without importing torch.distributed. Every function also takes a plain tensor."""

from typing import Any

from torch import Tensor

from meshwright.state_map import Index, full_index


def is_sharded(value: Tensor) -> bool:
    """Whether a tensor is a DTensor, even a replicated one.

    Args:
        value: A tensor.
    """
    return hasattr(value, "device_mesh")


def local(value: Any) -> Tensor:
    """This rank's local shard of a tensor.

    Args:
        value: A DTensor. A plain tensor is returned as it is.
    """
    shard: Tensor = value.to_local() if is_sharded(value) else value
    return shard


def _sharding_axes(value: Any) -> list[int]:
    """The mesh axes that shard it, outermost first. FSDP2 marks one that shards after tp or ep with a split factor."""
    if not is_sharded(value):
        return []
    axes = [axis for axis, placement in enumerate(value.placements) if hasattr(placement, "dim")]
    return sorted(axes, key=lambda axis: hasattr(value.placements[axis], "split_factor"))


def shard_index(value: Any) -> Index:
    """The index of this rank's local shard in the full tensor: a slice for each axis.

    Args:
        value: A DTensor. Of a plain tensor, the index takes everything.
    """
    index = list(full_index(value.shape))
    for mesh_axis in _sharding_axes(value):
        dimension = value.placements[mesh_axis].dim
        start = index[dimension].start
        stop = index[dimension].stop
        shard_size = -((start - stop) // value.device_mesh.size(mesh_axis))  # Rounded up.
        start += shard_size * value.device_mesh.get_coordinate()[mesh_axis]
        index[dimension] = slice(min(start, stop), min(start + shard_size, stop))
    return tuple(index)


def gathered(value: Any) -> Tensor:
    """All-gather a DTensor into the full, plain tensor. Every rank must call this.

    Args:
        value: A DTensor. A plain tensor is returned as it is.
    """
    if is_sharded(value):
        from torch.distributed.tensor import Replicate

        value = value.to(value.device_mesh.device_type)
        for mesh_axis in reversed(_sharding_axes(value)):  # One at a time, of which DTensor does not warn.
            placements = list(value.placements)
            placements[mesh_axis] = Replicate()
            value = value.redistribute(placements=placements)
        value = value.full_tensor()
    result: Tensor = value
    return result


def spec_of(value: Any) -> tuple[tuple[str, ...], ...]:
    """For each dimension, the names of the device mesh's dimensions that shard it."""
    spec: list[tuple[str, ...]] = [()] * value.ndim
    if is_sharded(value):
        for axis, placement in zip(value.device_mesh.mesh_dim_names or (), value.placements, strict=False):
            if hasattr(placement, "dim"):
                spec[placement.dim] += (axis,)
    return tuple(spec)
