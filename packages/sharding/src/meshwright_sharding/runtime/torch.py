"""A run on a mesh in PyTorch, with a process for each device.

Every process has a loss of its own, and gradients are averaged over all axes but tp, as FSDP2 and
DDP do. `pool` is the true adjoint of a sum, which makes that average the gradient of the pooled value.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright import Plan, UsageError
from meshwright.arrays.torch.host_copies import uploaded
from meshwright.modules.torch import is_sharded
from meshwright.runtime.process_group.torch import find, join
from meshwright.runtime.torch import TorchRun, map_tensors
from meshwright.world import World
from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import check_length
from meshwright_sharding.mesh.torch import Grid
from meshwright_sharding.options import warn_of_idle_options
from meshwright_sharding.specs import Axes, ways
from meshwright_sharding.strategies.placing.torch.stepping import Spread, Stepping
from meshwright_sharding.strategies.sequence.torch import attention
from meshwright_sharding.strategies.tensor.torch import linear_cross_entropy
from meshwright_sharding.trees import constrain


def start(plan: Plan, world: World) -> "MeshRun | None":
    if dist.is_initialized() and world.size != dist.get_world_size():  # The user has joined them.
        world = World(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
    if world.delegated and plan.device != "cpu":
        raise UsageError('Meshwright does not run PyTorch on TPUs. Set framework = "jax", or device = "cpu".')
    mesh = plan.mesh.lay_out(plan, world.size)
    if world.size == 1 and not plan.sharding.offload:
        return None
    warn_of_idle_options(
        plan.sharding.changed("sort_granules", "allow_split_physical_axes", "contiguous_submeshes"), "in PyTorch"
    )
    device = join(plan.device, world)
    # Hosts with unequal numbers of processes count as one, which all must see alike. A fake group cannot be asked.
    counts = {world.local_size} if dist.get_backend() == "fake" else set(find().exchange(world.local_size))
    hosts = world.size // world.local_size if len(counts) == 1 and world.size % world.local_size == 0 else 1
    mesh.within_granule(world.size if mesh.process_is_granule else hosts)
    return MeshRun(plan, mesh, hosts, device)


class MeshRun(TorchRun):
    def __init__(self, plan: Plan, mesh: Mesh, hosts: int, device: torch.device) -> None:
        self.mesh = mesh
        self.hosts = hosts
        self.device = device
        self.options = plan.sharding
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.axes = self.options.logical_axes()
        self.grid = Grid(mesh, hosts, device.type)
        self._batch, length = self.axes.resolve(["batch", "length"], mesh.sizes)
        self.batch_shards = ways(self._batch, mesh.sizes)
        self.length_shards = ways(length, mesh.sizes)
        self.length, self.tp, self._tokens = self.group(length), self.group(("tp",)), self.group(self._batch + length)
        self.token_shard = self._tokens.rank
        self.attention_calls = 0
        self.split_heads = set[int]()
        self.stepping = Stepping(splits_tokens=self._tokens.size > 1)
        self.closing.callback(self.stepping.close)

    def group(self, axes: Axes, purpose: str = "") -> TorchGroup:
        """All processes must ask for a group, in the same order."""
        axes = tuple(axis for axis, size in self.mesh.sizes.items() if axis in axes and size > 1)
        process_group = self.grid.process_group(axes, purpose) if axes else None
        return TorchGroup(process_group, ways(axes, self.mesh.sizes), self.grid.position(axes))

    def shard_batch(self, batch: Any) -> Any:
        position = self.grid.position(self._batch)
        shards = self.batch_shards

        def own(path: str, x: Tensor) -> Tensor:
            # With fewer rows than processes each takes all, since few models run on none. A mean is the same.
            if x.ndim and len(x) >= shards:
                x = x[len(x) * position // shards : len(x) * (position + 1) // shards]
            if x.ndim > 1 and x.shape[1] > 1 and self.length_shards > 1:
                check_length(x.shape[1], self.length_shards, f"the length of {path or 'the batch'}")
                x = x[:, self.length.part(x.shape[1])]
            return uploaded(x.contiguous(), self.device)

        return map_tensors(own, batch)

    def all_reduce_sum(self, local_sum: Tensor) -> Tensor:
        return self._tokens.all_reduce_sum(local_sum) if self._tokens.size > 1 else local_sum

    def all_reduce_max(self, x: Tensor, axis: str | None = None) -> Tensor:
        group = None if axis is None else self.group((axis,))
        x = x.detach().clone()
        if group is None or group.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, group and group.process_group)
        return x

    def gather_sequence(self, x: Tensor) -> tuple[Tensor, slice]:
        if self.length_shards == 1:
            return x, slice(None)
        return self.length.differentiable_all_gather(x, 1), self.length.part(x.shape[1] * self.length_shards)

    def own_features(self, x: Tensor, axis: int) -> Tensor:
        return self.tp.enter(x) if x.shape[axis] == 1 else self.tp.scatter(x, axis)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        shards = self.length_shards
        self.length_shards = 1
        self.attention_calls += 1
        try:
            yield
        finally:
            self.length_shards = shards

    def cache_shards(self) -> tuple[int, int | None]:
        return self._slots.size, self._slots.rank if self._slots.size > 1 else None

    def gather_cache_shards(self, x: Tensor) -> Tensor:
        return self._slots.all_gather(x[None], 0)

    @cached_property
    def _slots(self) -> TorchGroup:
        axes = self.axes.resolve(["kv_length"], self.mesh.sizes, "decode")[0]
        moved = [name for name in self.options.decode_axes if self.axes.of(name, "decode") != self.axes.of(name)]
        if "tp" in axes or {*moved} - {"kv_length", "length"}:
            raise UsageError(
                "In PyTorch, sharding.decode_axes can only move kv_length, to any axis but tp: the weights stay "
                "where they are. Change the key, or decode in JAX."
            )
        return self.group(axes)

    def square_sum(self, gradient: Any) -> Tensor:
        placements = enumerate(gradient.placements) if is_sharded(gradient) else ()
        parts = math.prod(gradient.device_mesh.size(i) for i, placement in placements if not placement.is_replicate())
        return super().square_sum(gradient) * (parts / self.size)

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        dist.all_reduce(total := super().squared_norm(gradients))
        return total

    @contextmanager
    def accumulating(self, model: Any, more: bool = True) -> Iterator[None]:
        spread = getattr(model, "meshwright_spread", Spread())
        spread.defer(more)
        try:
            yield
        finally:
            spread.defer(False)

    def clip_gradients(self, holder: Any, most: float) -> Any:
        getattr(holder, "meshwright_spread", Spread()).settle()
        return super().clip_gradients(holder, most)

    def constrain(self, x: Tensor, *axes: Any, mode: str | None = None) -> Any:
        return constrain(x, self.mesh, *axes, axes=self.axes, mode=mode)

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        if op == "attention" and (self.length_shards > 1 or self.tp.size > 1):
            return partial(attention, self, on_shard)
        if op == "linear_cross_entropy" and self.tp.size > 1:
            return partial(linear_cross_entropy, self.tp, on_shard)
        return on_shard
