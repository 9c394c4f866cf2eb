"""Lays a mesh over torch's processes. Process groups are cached, since each costs every process a handshake."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.specs import Axes, shard_count


def build(mesh: Mesh) -> DeviceMesh:
    if not dist.is_initialized() or dist.get_world_size() != mesh.devices:
        raise UsageError(f"This mesh needs {mesh.devices} processes that have joined. Use it inside meshwright.start.")
    grid = ProcessGrid(mesh, getattr(active.run, "hosts", 1), _device_type())
    return grid.device_mesh({axis: (axis,) for axis in mesh.sizes})


def _device_type() -> str:
    if active.run:
        return str(active.run.device.type)
    return "cuda" if "nccl" in dist.get_backend() else "cpu"


class ProcessGrid:
    """The processes in a mesh's layout, and this one's place there."""

    def __init__(self, mesh: Mesh, hosts: int, device_type: str) -> None:
        self.sizes = mesh.sizes
        self.device_type = device_type
        self.ranks = mesh.ranks(mesh.devices if mesh.process_is_granule else hosts)

    def position(self, axes: Axes) -> int:
        """This process's index along the axes."""
        _, index = np.argwhere(self._regrouped(axes) == dist.get_rank())[0]
        return int(index)

    def ranks_at(self, axis: str, positions: Iterable[int]) -> tuple[int, ...]:
        """All processes that have one of these indices along the axis."""
        return tuple(sorted(self._regrouped((axis,))[:, list(positions)].ravel().tolist()))

    def process_group(self, axes: Axes, purpose: str = "", positions: Iterable[int] | None = None) -> Any:
        """This process's group along the axes. Collectives of different purposes need not keep one order.

        With `positions`, a group has only the processes at those indices, and any other gets None.
        """
        members = self._regrouped(axes)[:, slice(None) if positions is None else sorted(positions)]
        groups = tuple(tuple(ranks) for ranks in members.tolist())
        return _subgroup(dist.group.WORLD, groups, purpose)

    def device_mesh(self, dimensions: Mapping[str, Axes]) -> DeviceMesh:
        """A `DeviceMesh` with a dimension for each entry. The first also takes the axes that none names."""
        ranks = self._regrouped(*dimensions.values())
        ranks = ranks.reshape(-1, *ranks.shape[2:])
        flat_ranks = tuple(ranks.ravel().tolist())
        return _device_mesh(dist.group.WORLD, self.device_type, ranks.shape, flat_ranks, tuple(dimensions))

    def _regrouped(self, *merged: Axes) -> Array:
        """The ranks, with one dimension for each of these sets of axes, and a first for all others."""
        order = list(self.sizes)
        sources = [order.index(axis) for axes in merged for axis in axes if axis in self.sizes]
        moved = np.moveaxis(self.ranks, sources, range(-len(sources), 0))
        return moved.reshape(-1, *(shard_count(axes, self.sizes) for axes in merged))


# `world` and `purpose` serve only as keys of the caches.
@cache
def _subgroup(world: Any, groups: tuple[tuple[int, ...], ...], purpose: str) -> Any:
    own_group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
    return own_group


@cache
def _device_mesh(
    world: Any, device_type: str, shape: tuple[int, ...], ranks: tuple[int, ...], names: Axes
) -> DeviceMesh:
    return DeviceMesh(device_type, np.reshape(ranks, shape), mesh_dim_names=names)
