"""A run on a mesh in JAX. Arrays are global, and XLA sums what must be summed."""

from collections.abc import Callable
from typing import Any

import jax

from meshwright import Plan
from meshwright.modules.jax import find_device, is_sharded
from meshwright.runtime.jax import JaxRun
from meshwright.runtime.process_group.jax import join
from meshwright.runtime.run import active
from meshwright.world import World
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.jax import is_per_shard, named, over_shards
from meshwright_sharding.mesh.sizes import check_length
from meshwright_sharding.runtime.tokenwise import axes_of
from meshwright_sharding.specs import Spec, as_spec, ways
from meshwright_sharding.strategies.sequence.jax import attention
from meshwright_sharding.strategies.tensor.jax import linear_cross_entropy
from meshwright_sharding.trees.jax import distribute

_OPS: dict[str, Callable[..., Any]] = {"attention": attention, "linear_cross_entropy": linear_cross_entropy}


def start(plan: Plan, world: World) -> "MeshRun | None":
    join(plan.device, world)
    device = find_device(plan.device)
    devices = [device] if ":" in plan.device and jax.process_count() == 1 else jax.devices(device.platform)
    mesh = plan.mesh.lay_out(plan, len(devices))
    return MeshRun(plan, mesh, devices, device) if len(devices) > 1 else None


def start_abstract(plan: Plan, devices: list[Any]) -> "MeshRun":
    active.run = run = MeshRun(plan, plan.mesh.lay_out(plan, len(devices)), devices, devices[0])
    run.closing.enter_context(jax.sharding.use_abstract_mesh(run.devices.abstract_mesh))
    return run


class MeshRun(JaxRun):
    def __init__(self, plan: Plan, mesh: Mesh, devices: list[Any], device: Any) -> None:
        self.mesh = mesh
        self.device = device
        self.options = plan.sharding
        self.rank = jax.process_index()
        self.size = jax.process_count()
        self.axes = self.options.logical_axes()
        self.devices = mesh.for_jax(devices)
        self.batch_shards, self.length_shards = (
            ways(axes, mesh.sizes) for axes in self.axes.resolve(["batch", "length"], mesh.sizes)
        )

    def fit(self, shape: tuple[int, ...], *names: Any, mode: str | None = None) -> Spec:
        """The spec of an array whose first dimensions have these names."""
        spec: Spec = self.axes.fit((*names, *[None] * len(shape))[: len(shape)], shape, self.mesh.sizes, mode)
        return spec

    def place(self, x: Any) -> Any:
        if x.ndim > 1 and x.shape[1] > 1:
            check_length(x.shape[1], self.length_shards, "the batch's length")
        return distribute(x, named(self.devices, self.fit(x.shape, "batch", "length")))

    def constrain(self, x: Any, *axes: Any, mode: str | None = None) -> Any:
        spec = self.axes.fit(axes, x.shape, self.mesh.sizes, mode)
        return x if is_per_shard() else distribute(x, named(self.devices, spec))

    def cache_shards(self) -> tuple[int, int | None]:
        return ways(self.axes.resolve(["batch", "kv_length"], self.mesh.sizes, "decode")[1], self.mesh.sizes), None

    def all_reduce_max(self, x: Any, axis: str | None = None) -> Any:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return jax.lax.pmax(jax.lax.stop_gradient(x), axis or manual) if manual else x

    def during_step(self, sharding: Any, *, gradient: bool = False) -> Any:
        if not self.options.zero or (gradient and self.options.zero == 2):
            return sharding
        return named(self.devices, [tuple(axis for axis in axes if axis != "dp") for axes in as_spec(sharding.spec)])

    def replicated(self) -> Any:
        return named(self.devices, ())

    def shard_op(self, op: str, on_shard: Callable[..., Any]) -> Callable[..., Any]:
        def over_mesh(*arrays: Any, **options: Any) -> Any:
            on_mesh = any(isinstance(x, jax.core.Tracer) or is_sharded(x) for x in arrays)
            if not on_mesh or is_per_shard():
                return on_shard(*arrays, **options)
            if op in _OPS:
                return _OPS[op](self, on_shard, *arrays, **options)
            # A grouped product's rows depend on one another's sizes, so every device takes it whole.
            names = axes_of(op, *arrays) or [()] * len(arrays)
            pairs = zip(arrays, names, strict=True)
            specs = tuple(self.fit(x.shape, *axes) if axes and x is not None else () for x, axes in pairs)
            function = over_shards(self.devices, lambda *parts: (on_shard(*parts, **options),), specs, specs[:1])
            return function(*arrays)[0]

        return over_mesh
