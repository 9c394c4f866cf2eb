"""A run on a mesh in JAX. Arrays are global, and XLA inserts the all-reduces."""

from collections.abc import Callable
from typing import Any

import jax

from meshwright import Plan
from meshwright.modules.jax import find_device, is_sharded, per_device_axes
from meshwright.runtime.jax import JaxRun
from meshwright.runtime.process_group.jax import join
from meshwright.runtime.run import active
from meshwright.world import World
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.jax import in_shard_map, in_stage, jit_shard_map, named_sharding
from meshwright_sharding.mesh.sizes import check_length
from meshwright_sharding.runtime.tokenwise import argument_axes
from meshwright_sharding.specs import Spec, as_spec, shard_count, without_axis
from meshwright_sharding.strategies.pipeline import jax as pipelining
from meshwright_sharding.strategies.sequence.jax import attention
from meshwright_sharding.strategies.sequence.recurrent.jax import RECURRENT_OPS
from meshwright_sharding.strategies.tensor.jax import linear_cross_entropy
from meshwright_sharding.trees.jax import distribute

# The ops that need collectives.
_COLLECTIVE_OPS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "linear_cross_entropy": linear_cross_entropy,
    **RECURRENT_OPS,
}


def start(plan: Plan, world: World) -> "JaxMeshRun | None":
    """Join the process group and build the mesh. None on one device."""
    join(plan.device, world)
    device = find_device(plan.device)
    names_one_device = ":" in plan.device and jax.process_count() == 1
    devices = [device] if names_one_device else jax.devices(device.platform)
    mesh = plan.mesh.lay_out(plan, len(devices))
    return JaxMeshRun(plan, mesh, devices, device) if len(devices) > 1 else None


def start_abstract(plan: Plan, devices: list[Any]) -> "JaxMeshRun":
    """Start a run on devices that are only compiled for."""
    run = JaxMeshRun(plan, plan.mesh.lay_out(plan, len(devices)), devices, devices[0])
    active.run = run
    run.closing.enter_context(jax.sharding.use_abstract_mesh(run.jax_mesh.abstract_mesh))
    return run


class JaxMeshRun(JaxRun):
    def __init__(self, plan: Plan, mesh: Mesh, devices: list[Any], device: Any) -> None:
        self.mesh = mesh
        self.device = device
        self.options = plan.sharding
        self.rank = jax.process_index()
        self.size = jax.process_count()
        self.stages = mesh.sizes["pp"]
        self._axes_in_stage: LogicalAxes = self.options.logical_axes()
        self._axes_outside: LogicalAxes = self.options.logical_axes(pp_splits_batch=True)
        self.jax_mesh = mesh.for_jax(devices)
        batch_axes, length_axes = self.axes.resolve(["batch", "length"], mesh.sizes)
        self.batch_shards = shard_count(batch_axes, mesh.sizes)
        self.length_shards = shard_count(length_axes, mesh.sizes)

    @property
    def axes(self) -> LogicalAxes:
        return self._axes_in_stage if in_stage() else self._axes_outside

    def spec_for(self, shape: tuple[int, ...], *names: Any) -> Spec:
        """The spec of an array whose first dimensions have these logical axes."""
        padded = (*names, *[None] * len(shape))
        return self.axes.fit(padded[: len(shape)], shape, self.mesh.sizes)

    def place(self, x: Any) -> Any:
        if x.ndim > 1 and x.shape[1] > 1:
            check_length(x.shape[1], self.length_shards, "the batch's length")
        return distribute(x, named_sharding(self.jax_mesh, self.spec_for(x.shape, "batch", "length")))

    def constrain(self, x: Any, *axes: Any, mode: str | None = None) -> Any:
        spec = self.axes.fit(axes, x.shape, self.mesh.sizes, mode)
        return x if in_shard_map() else distribute(x, named_sharding(self.jax_mesh, spec))

    def pipeline(self, stage: Callable[..., Any], x: Any, by_row: Any, weights: Any, state: Any) -> tuple[Any, Any]:
        return pipelining.pipeline(self, stage, x, by_row, weights, state)

    def layer_of(self, stack: Any, index: Any) -> Any:
        return pipelining.layer_of(self.stages, stack, index)

    def cache_shards(self) -> tuple[int, int | None]:
        _, slot_axes = self.axes.resolve(["batch", "kv_length"], self.mesh.sizes, "decode")
        return shard_count(slot_axes, self.mesh.sizes), None

    def all_reduce_max(self, x: Any, axis: str | None = None) -> Any:
        manual_axes = per_device_axes()
        return jax.lax.pmax(jax.lax.stop_gradient(x), axis or manual_axes) if manual_axes else x

    def during_step(self, sharding: Any, *, gradient: bool = False) -> Any:
        if not self.options.zero or (gradient and self.options.zero == 2):
            return sharding
        return named_sharding(self.jax_mesh, without_axis(as_spec(sharding.spec), "dp"))

    def replicated(self) -> Any:
        return named_sharding(self.jax_mesh, ())

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        def over_mesh(*arrays: Any, **options: Any) -> Any:
            on_mesh = any(isinstance(x, jax.core.Tracer) or is_sharded(x) for x in arrays)
            if not on_mesh or in_shard_map():
                return on_shard(*arrays, **options)
            if op in _COLLECTIVE_OPS:
                return _COLLECTIVE_OPS[op](self, on_shard, *arrays, **options)
            specs = self._argument_specs(op, arrays)
            mapped = jit_shard_map(self.jax_mesh, lambda *shards: (on_shard(*shards, **options),), specs, specs[:1])
            (result,) = mapped(*arrays)
            return result

        return over_mesh

    def _argument_specs(self, op: str, arrays: tuple[Any, ...]) -> tuple[Spec, ...]:
        names = argument_axes(op, *arrays)
        if names is None:  # A grouped matmul's rows depend on one another's sizes, so every device takes it whole.
            return ((),) * len(arrays)
        return tuple(
            self.spec_for(x.shape, *axes) if axes and x is not None else ()
            for x, axes in zip(arrays, names, strict=True)
        )
