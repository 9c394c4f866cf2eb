"""The sharding stage of `prepare`: the parallelism strategies check the plan, and then each does its part."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from meshwright import Plan, Run, UsageError
from meshwright.arrays import Array, framework_of
from meshwright.modules import Module, backend, backend_of
from meshwright.preparation import Preparation
from meshwright.registry import registry
from meshwright_sharding.inventory import Inventory
from meshwright_sharding.logical_axes import DEFAULT_AXES
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import outside_axes
from meshwright_sharding.model_dims import ModelDims
from meshwright_sharding.options import ShardingOptions, warn_of_unused_options
from meshwright_sharding.placement import Placement
from meshwright_sharding.specs import Spec, describe, only_axes
from meshwright_sharding.stages import Stages
from meshwright_sharding.strategies import placing

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun
    from meshwright_sharding.runtime.torch import TorchMeshRun

#: What a strategy returns once it has checked the plan: the function that changes the model, if it has to.
Work = Callable[[], None] | None

# The keys of [sharding] that a run goes by, and that the plan for `prepare` must therefore share.
_KEYS_OF_THE_RUN = ("zero", "offload", "offload_folder", "sp_method", "axes", "decode_axes")


class Job:
    """A model and a mesh: core's `Sharding`, and what our own strategies need besides.

    Args:
        model: The module to shard.
        plan: The whole plan.
        mesh: The mesh to shard it over.
        run: The started run. The planner has none.
        why_not_sp: Why the model needs each sequence on one device, if it does.
        why_not_pp: Why it needs all its blocks on one device, if it does.
    """

    def __init__(
        self,
        model: Module,
        plan: Plan,
        mesh: Mesh,
        run: Run | None = None,
        why_not_sp: str | None = None,
        why_not_pp: str | None = None,
    ) -> None:
        self.model = model
        self.plan = plan
        self.mesh = mesh
        self.run = run
        self.why_not_sp = why_not_sp
        self.why_not_pp = why_not_pp
        self.options: ShardingOptions = plan.sharding
        self.sizes = mesh.sizes
        self.framework = backend_of(model).NAME
        self.axes = self.options.logical_axes(pp_splits_batch=self.framework == "jax")
        self.notes: list[tuple[str, str]] = []

    @cached_property
    def dims(self) -> ModelDims:
        return ModelDims.of(self.model)

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.model, self.options)

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.inventory, self.sizes, self.options)

    @cached_property
    def stages(self) -> Stages:
        """In PyTorch under pp, which devices have each module."""
        return Stages(self.model, self.sizes["pp"], self.options.virtual_stages)

    def is_held(self, path: str) -> bool:
        """Whether this process has a module or a parameter. In PyTorch under pp, it has only those of its stages."""
        return self.sizes["pp"] == 1 or self.torch_run.stage in self.stages.positions_of(path)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self.placement.specs

    @property
    def torch_run(self) -> "TorchMeshRun":
        """`run`, for work that is done only in PyTorch."""
        return cast("TorchMeshRun", self.run)

    @property
    def jax_run(self) -> "JaxMeshRun":
        """`run`, for work that is done only in JAX."""
        return cast("JaxMeshRun", self.run)

    def note(self, name: str, how: str) -> None:
        self.notes.append((name, how))

    def splits(self, logical_axis: str) -> bool:
        """Whether the mesh splits that axis. The batch takes a mesh axis before the length can."""
        names = ["batch", "length"] if logical_axis == "length" else [logical_axis]
        return bool(self.axes.resolve(names, self.sizes)[-1])

    def only_in_torch(self, apply: Callable[["Job"], None]) -> Work:
        """A strategy's work. JAX needs none: placing the parameters and running layers in `shard_map` does it all."""
        return partial(apply, self) if self.framework == "torch" else None

    def warn_if_set(self, key: str, reason: str) -> None:
        """Warn of a key of [sharding] that has no effect here. The planner stays silent."""
        if self.run is not None:
            warn_of_unused_options(self.options.changed(key), reason)

    def check(self) -> list[Callable[[], None]]:
        """Refuse a mesh that cannot work, or return the strategies' work."""
        self._check_axes()
        entries = sorted(registry().entries("strategies"), key=lambda entry: entry.description.order)
        steps = []
        for entry in entries:
            strategy = registry().unique("strategies", entry).load()
            work = strategy(self)
            if work is not None:
                steps.append(work)
        return steps

    def check_rules(self) -> None:
        """Refuse rules that cannot be followed, or that shard weights differently which belong together."""
        self.placement.specs  # noqa: B018 - reading them checks them

    def _check_axes(self) -> None:
        for name, default in DEFAULT_AXES.items():
            allowed = (*default, "sp") if name == "batch" else default
            if forbidden := [axis for axis in self.options.logical_axes().of(name) if axis not in allowed]:
                raise UsageError(
                    f"sharding.axes puts {name} on {forbidden[0]}, but for training prepare can put it only on "
                    f"{', '.join(allowed) or 'no axis'}, or leave it unsharded. Change the key, or lay the model out "
                    "with meshwright_sharding.shard."
                )
        if self.splits("heads") != self.splits("kv_heads"):
            raise UsageError("sharding.axes must split both heads and kv_heads, or neither. Give them the same value.")


def shard_model(preparation: Preparation) -> Callable[[], None]:
    """The transform: checks the plan against the model and the run, and returns the function that shards the model."""
    plan = preparation.plan
    run = preparation.run
    if run is None or run.mesh is None:
        _check_without_mesh(plan, run, preparation.backend.NAME)
        return lambda: None
    _check_plan_of_run(plan, cast("TorchMeshRun | JaxMeshRun", run))
    job = Job(preparation.model, plan, run.mesh, run, preparation.needs_full_sequence, preparation.needs_all_blocks)
    steps = job.check()
    job.check_rules()
    job.inventory.warn_of_unused_rules()
    placer = placing.backend(job.framework)
    placer.check(job)

    def apply() -> None:
        job.model = preparation.model
        del job.inventory, job.placement  # The earlier stages have changed the layers since.
        vars(job).pop("stages", None)
        placer.place(job)
        for step in steps:
            step()
        _report(job, preparation)

    return apply


def _check_without_mesh(plan: Plan, run: Run | None, framework: str) -> None:
    if run is None and any(size > 1 for size in plan.mesh.sizes().values()):
        raise UsageError("This plan has a mesh of several devices. Call prepare inside `with meshwright.start(plan)`.")
    plan.mesh.lay_out(plan, 1)  # It refuses sizes that one device cannot have.
    unused = [key for key in plan.sharding.changed() if framework == "torch" or not key.startswith("offload")]
    warn_of_unused_options(unused, "on one device" if run else "outside meshwright.start")


def _check_plan_of_run(plan: Plan, run: "TorchMeshRun | JaxMeshRun") -> None:
    if plan.mesh.model_fields_set and plan.mesh.lay_out(plan, run.mesh.devices).sizes != run.mesh.sizes:
        raise UsageError(
            f"The run was started with the mesh {run.mesh}, and this plan has another. Use one plan for both."
        )
    for key in _KEYS_OF_THE_RUN:
        if getattr(plan.sharding, key) != getattr(run.options, key):
            raise UsageError(f"The run was started with another sharding.{key}. Give start and prepare the same plan.")


def _report(job: Job, preparation: Preparation) -> None:
    """Add the strategies' notes, and how each parameter is sharded, to the model's report."""
    for name, detail in job.notes:
        preparation.changed(name, detail)
    outside = [axis for axis in outside_axes(job.sizes) if job.sizes[axis] > 1]
    parameters = preparation.backend.parameters(job.model)
    for weight in job.inventory.weights:
        placed = job.placement.placed[weight]
        for path, part, spec in zip(weight.paths, weight.parts, placed.specs, strict=True):
            if path in job.inventory.annotated:
                preparation.changed(path, f"{describe(job.inventory.annotated[path])}, as it is annotated")
                continue
            if outside and path in parameters:
                spec = _with_actual_outside_axes(path, parameters[path].value, part.shape, spec, outside)
            preparation.changed(path, describe(spec) + _describe_stage(job, path))
        if placed.note:
            preparation.left_alone(weight.path, placed.note)


def _describe_stage(job: Job, path: str) -> str:
    if job.framework != "torch" or job.sizes["pp"] == 1:
        return ""
    return f", at pp {' and '.join(map(str, sorted(job.stages.positions_of(path))))}"


def _with_actual_outside_axes(path: str, value: Array, shape: tuple[int, ...], spec: Spec, outside: list[str]) -> Spec:
    """The spec with the outside axes that really split the parameter. Those of the rules must be among them."""
    if tuple(value.shape) != shape:  # Its strategy keeps a shard as a plain array.
        return spec
    actual_spec = only_axes(backend(framework_of(value)).spec_of(value), outside)
    merged = []
    for requested, actual in zip(spec, actual_spec, strict=True):
        if missing := [axis for axis in outside_axes(requested) if axis not in actual]:
            raise UsageError(
                f"The partition rules split {path} over {missing[0]}, and the strategy of that axis did not. "
                "Change sharding.rules."
            )
        merged.append(tuple(dict.fromkeys(requested + actual)))
    return tuple(merged)
