"""A run on a mesh in PyTorch, with a process for each device.

Every process has a loss of its own, and gradients are averaged over all axes but tp, as FSDP2 and
DDP do. `all_reduce_sum` has the true adjoint of a sum, which makes that average the gradient of the summed value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright import Plan, UsageError
from meshwright.arrays.torch.host_copies import uploaded
from meshwright.files.host_arrays import Host, release_pages
from meshwright.modules.torch import is_sharded
from meshwright.runtime.process_group.torch import find, join
from meshwright.runtime.torch import TorchRun, map_tensors
from meshwright.world import World
from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import check_length
from meshwright_sharding.mesh.torch import ProcessGrid
from meshwright_sharding.options import warn_of_unused_options
from meshwright_sharding.specs import Axes, shard_count
from meshwright_sharding.strategies.pipeline.torch.pipeline import PIPELINE
from meshwright_sharding.strategies.placing.torch.optimizer_hooks import OptimizerHooks
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE, ShardedState
from meshwright_sharding.strategies.sequence.recurrent.torch import RECURRENT_OPS
from meshwright_sharding.strategies.sequence.torch import attention
from meshwright_sharding.strategies.tensor.torch import linear_cross_entropy
from meshwright_sharding.trees import constrain


def start(plan: Plan, world: World) -> "TorchMeshRun | None":
    """Join the process group and build the mesh. None on one device, unless the plan offloads."""
    if dist.is_initialized() and world.size != dist.get_world_size():  # The user has made the process group.
        world = World(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
    if world.delegated and plan.device != "cpu":
        raise UsageError('Meshwright does not run PyTorch on TPUs. Set framework = "jax", or device = "cpu".')
    mesh = plan.mesh.lay_out(plan, world.size)
    if world.size == 1 and not plan.sharding.offloads:
        return None
    jax_only = plan.sharding.changed("sort_granules", "allow_split_physical_axes", "contiguous_submeshes")
    warn_of_unused_options(jax_only, "in PyTorch")
    device = join(plan.device, world)
    hosts = _count_hosts(world)
    mesh.within_granule(world.size if mesh.process_is_granule else hosts)  # It refuses a mesh that does not fit them.
    return TorchMeshRun(plan, mesh, hosts, device)


def _count_hosts(world: World) -> int:
    """Hosts with unequal numbers of processes count as one, which all processes must see alike."""
    is_fake = dist.get_backend() == "fake"  # A fake process group cannot be asked.
    local_sizes = {world.local_size} if is_fake else set(find().exchange(world.local_size))
    are_equal = len(local_sizes) == 1 and world.size % world.local_size == 0
    return world.size // world.local_size if are_equal else 1


class TorchMeshRun(TorchRun):
    """A run with a process group for each set of mesh axes that is asked for.

    Attributes:
        disk: Makes the arrays of what is offloaded to a folder.
        is_in_stage: Whether a pipeline's schedule is running the loss.
        attention_calls: Counts the calls that see the other shards of the length, to notice a model that makes none.
        split_head_counts: The numbers of heads that a process has of attention layers that tp splits.
    """

    def __init__(self, plan: Plan, mesh: Mesh, hosts: int, device: torch.device) -> None:
        self.mesh = mesh
        self.hosts = hosts
        self.device = device
        self.options = plan.sharding
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.axes = self.options.logical_axes()
        self.grid = ProcessGrid(mesh, hosts, device.type)

        self._batch_axes, length_axes = self.axes.resolve(["batch", "length"], mesh.sizes)
        self.batch_shards = shard_count(self._batch_axes, mesh.sizes)
        self.length_shards = shard_count(length_axes, mesh.sizes)
        self.length_group = self.group(length_axes)
        self.tp_group = self.group(("tp",))
        self._token_group = self.group(self._batch_axes + length_axes)
        self.token_shard = self._token_group.rank

        self.stages = mesh.sizes["pp"]
        self.stage = self.grid.position(("pp",))
        self.is_in_stage = False

        self.attention_calls = 0
        self.split_head_counts: set[int] = set()
        self.disk = None if self.options.offload_folder is None else Host(self.options.offload_folder)
        self.optimizer_hooks = OptimizerHooks(self.disk, splits_tokens=self._token_group.size > 1)
        self.closing.callback(self.optimizer_hooks.close)

    def group(self, axes: Axes, purpose: str = "") -> TorchGroup:
        """This process's group along the axes. All processes must ask for it, in the same order."""
        axes = tuple(axis for axis, size in self.mesh.sizes.items() if axis in axes and size > 1)
        process_group = self.grid.process_group(axes, purpose) if axes else None
        return TorchGroup(process_group, shard_count(axes, self.mesh.sizes), self.grid.position(axes))

    def shard_batch(self, batch: Any) -> Any:
        position = self.grid.position(self._batch_axes)
        shards = self.batch_shards

        def local_shard(path: str, x: Tensor) -> Tensor:
            # With fewer sequences than processes each takes all, since few models run on none. A mean is the same.
            if x.ndim and len(x) >= shards:
                x = x[len(x) * position // shards : len(x) * (position + 1) // shards]
            if x.ndim > 1 and x.shape[1] > 1 and self.length_shards > 1:
                check_length(x.shape[1], self.length_shards, f"the length of {path or 'the batch'}")
                x = x[:, self.length_group.local_slice(x.shape[1])]
            return uploaded(x.contiguous(), self.device)

        return map_tensors(local_shard, batch)

    def forward_backward(self, model: Any, micro_batches: Sequence[Any], loss: Callable[[Any, Any], Any]) -> list[Any]:
        if self.stages == 1:
            return super().forward_backward(model, micro_batches, loss)
        if PIPELINE.get(model) is None:
            raise UsageError("Under mesh.pp, a step trains one model, which prepare has returned in this run.")
        from meshwright_sharding.strategies.pipeline.torch.schedule import ScheduledPasses

        return ScheduledPasses(model, micro_batches, loss).run()

    def all_reduce_sum(self, local_sum: Tensor) -> Tensor:
        return self._token_group.all_reduce_sum(local_sum) if self._token_group.size > 1 else local_sum

    def all_reduce_max(self, x: Tensor, axis: str | None = None) -> Tensor:
        group = None if axis is None else self.group((axis,))
        x = x.detach().clone()
        if group is None or group.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, group and group.process_group)
        return x

    def gather_sequence(self, x: Tensor) -> tuple[Tensor, slice]:
        if self.length_shards == 1:
            return x, slice(None)
        group = self.length_group
        return group.differentiable_all_gather(x, 1), group.local_slice(x.shape[1] * self.length_shards)

    def feature_shard(self, x: Tensor, axis: int) -> Tensor:
        return self.tp_group.copy_to_region(x) if x.shape[axis] == 1 else self.tp_group.scatter_to_region(x, axis)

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
        group = self._cache_group
        position = group.rank if group.size > 1 else None
        return group.size, position

    def gather_cache_shards(self, x: Tensor) -> Tensor:
        return self._cache_group.all_gather(x[None], 0)

    @cached_property
    def _cache_group(self) -> TorchGroup:
        """The processes that split a KV cache's slots."""
        (axes,) = self.axes.resolve(["kv_length"], self.mesh.sizes, "decode")
        moved = {name for name in self.options.decode_axes if self.axes.of(name, "decode") != self.axes.of(name)}
        if "tp" in axes or moved - {"kv_length", "length"}:
            raise UsageError(
                "In PyTorch, sharding.decode_axes can only move kv_length, to any axis but tp: the weights stay "
                "where they are. Change the key, or decode in JAX."
            )
        return self.group(axes)

    def square_sum(self, gradient: Any) -> Tensor:
        """Weighted so that, summed over the processes of a stage, the replicas of a shard count once."""
        release_pages()
        placements = enumerate(gradient.placements) if is_sharded(gradient) else ()
        shards = math.prod(gradient.device_mesh.size(i) for i, placement in placements if not placement.is_replicate())
        return super().square_sum(gradient) * (shards * self.stages / self.size)

    def scale_gradients(self, gradients: list[Tensor], factor: Tensor | float) -> None:
        for some in [gradients] if self.disk is None else ([gradient] for gradient in gradients):
            super().scale_gradients(some, factor)
            release_pages()

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        copies: dict[int, int] = {}
        for model in self.optimizer_hooks.models:
            if pipeline := PIPELINE.get(model):
                copies |= pipeline.copies_by_gradient(model)
        present = [gradient for gradient in gradients if not gradient.is_meta]
        sums = [self.square_sum(gradient) / copies.get(id(gradient), self.stages) for gradient in present]
        total = torch.stack([torch.zeros((), device=self.device), *sums]).sum()
        dist.all_reduce(total)
        return total

    @contextmanager
    def accumulating(self, model: Any, more: bool = True) -> Iterator[None]:
        state = SHARDED_STATE.get(model) or ShardedState()
        state.defer_gradient_sync(more)
        try:
            yield
        finally:
            state.defer_gradient_sync(False)

    def clip_gradients(self, holder: Any, most: float) -> Any:
        if state := SHARDED_STATE.get(holder):
            state.before_using_gradients()
        return super().clip_gradients(holder, most)

    def constrain(self, x: Tensor, *axes: Any, mode: str | None = None) -> Any:
        return constrain(x, self.mesh, *axes, axes=self.axes, mode=mode)

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        if op == "attention" and (self.length_shards > 1 or self.tp_group.size > 1):
            return partial(attention, self, on_shard)
        if op in RECURRENT_OPS and self.length_shards > 1:
            return partial(RECURRENT_OPS[op], self.length_group, on_shard)
        if op == "linear_cross_entropy" and self.tp_group.size > 1:
            return partial(linear_cross_entropy, self.tp_group, on_shard)
        return on_shard
