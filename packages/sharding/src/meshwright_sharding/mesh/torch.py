"""Lays a mesh over torch's processes. Groups are made once, since each costs every process a handshake."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.specs import Axes, ways


def build(mesh: Mesh) -> DeviceMesh:
    if not dist.is_initialized() or dist.get_world_size() != mesh.devices:
        raise UsageError(f"This mesh needs {mesh.devices} processes that have joined. Use it inside meshwright.start.")
    kind = active.run.device.type if active.run else "cuda" if "nccl" in dist.get_backend() else "cpu"
    grid = Grid(mesh, getattr(active.run, "hosts", 1), kind)
    return grid.device_mesh({axis: (axis,) for axis in mesh.sizes})


class Grid:
    """The processes in a mesh's layout, and this one's place there."""

    def __init__(self, mesh: Mesh, hosts: int, device_type: str) -> None:
        self.sizes = mesh.sizes
        self.device_type = device_type
        self.ranks = mesh.ranks(mesh.devices if mesh.process_is_granule else hosts)

    def regrouped(self, *merged: Axes) -> Array:
        """The ranks, with one dimension for each of these sets of axes, and a first for all others."""
        order = list(self.sizes)
        named = [axis for axes in merged for axis in axes if axis in self.sizes]
        moved = np.moveaxis(self.ranks, [order.index(axis) for axis in named], range(-len(named), 0))
        return moved.reshape(-1, *(ways(axes, self.sizes) for axes in merged))

    def position(self, axes: Axes) -> int:
        return int(np.argwhere(self.regrouped(axes) == dist.get_rank())[0, 1])

    def process_group(self, axes: Axes, purpose: str = "") -> Any:
        """This process's group along the axes. Collectives of different purposes need not keep one order."""
        return _subgroup(dist.group.WORLD, tuple(map(tuple, self.regrouped(axes).tolist())), purpose)

    def device_mesh(self, dimensions: Mapping[str, Axes]) -> DeviceMesh:
        """With a dimension for each entry. The first also takes the axes that none names."""
        ranks = self.regrouped(*dimensions.values())
        ranks = ranks.reshape(-1, *ranks.shape[2:])
        return _device_mesh(
            dist.group.WORLD, self.device_type, ranks.shape, tuple(ranks.ravel().tolist()), tuple(dimensions)
        )


@cache
def _subgroup(world: Any, members: tuple[tuple[int, ...], ...], purpose: str) -> Any:
    return dist.new_subgroups_by_enumeration(list(map(list, members)))[0]


@cache
def _device_mesh(world: Any, kind: str, shape: tuple[int, ...], ranks: tuple[int, ...], names: Axes) -> DeviceMesh:
    return DeviceMesh(kind, np.reshape(ranks, shape), mesh_dim_names=names)
