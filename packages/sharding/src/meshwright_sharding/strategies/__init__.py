"""The sharding stage of `prepare`: the strategies check the plan, and then each does its part."""

from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

from meshwright import Plan, UsageError
from meshwright.arrays import Array, framework_of
from meshwright.modules import Module, backend, backend_of
from meshwright.preparation import Preparation
from meshwright.registry import registry
from meshwright_sharding.facts import Facts
from meshwright_sharding.inventory import Inventory
from meshwright_sharding.logical_axes import DEFAULTS
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import outside_axes
from meshwright_sharding.options import warn_of_idle_options
from meshwright_sharding.placement import Placement
from meshwright_sharding.specs import Spec, describe

Work = Callable[[], None] | None


class Job:
    """A model and a mesh: core's `Sharding`, and what our own strategies need besides. A planner has no run."""

    def __init__(self, model: Module, plan: Plan, mesh: Mesh, run: Any = None, whole_rows: str | None = None) -> None:
        self.model = model
        self.plan = plan
        self.mesh = mesh
        self.run = run
        self.whole_rows = whole_rows
        self.options = plan.sharding
        self.sizes = mesh.sizes
        self.facts = Facts.of(model)
        self.framework = backend_of(model).NAME
        self.axes = plan.sharding.logical_axes()
        self.notes: list[tuple[str, str]] = []

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.model, self.options)

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.inventory, self.sizes, self.options)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self.placement.specs

    def note(self, name: str, how: str) -> None:
        self.notes.append((name, how))

    def splits(self, logical: str) -> bool:
        """The batch takes an axis before the length can."""
        return bool(self.axes.resolve(["batch" if logical == "length" else None, logical], self.sizes)[1])

    def in_torch(self, package: str, function: str) -> Work:
        """A strategy's work. In JAX, placing the parameters and running layers per shard does it all."""
        if self.framework != "torch":
            return None
        return lambda: getattr(import_module(f"{package}.torch"), function)(self)

    def warn_if_set(self, key: str, why: str) -> None:
        """Of a key of [sharding] that has nothing to do here."""
        if self.run is not None:
            warn_of_idle_options(self.options.changed(key), why)

    def check(self) -> list[Callable[[], None]]:
        """Refuse a mesh that cannot work, or return the strategies' work."""
        self._check_axes()
        entries = sorted(registry().entries("strategies"), key=lambda entry: entry.description.order)
        steps = [registry().unique("strategies", entry).load()(self) for entry in entries]
        return [step for step in steps if step is not None]

    def _check_axes(self) -> None:
        for name, usual in DEFAULTS.items():
            allowed = (*usual, "sp") if name == "batch" else usual
            if strays := [axis for axis in self.axes.of(name) if axis not in allowed]:
                raise UsageError(
                    f"sharding.axes puts {name} on {strays[0]}, but for training prepare can put it only on "
                    f"{', '.join(allowed) or 'no axis'}, or leave it unsharded. Change the key, or lay the model out "
                    "with meshwright_sharding.shard."
                )
        if self.splits("heads") != self.splits("kv_heads"):
            raise UsageError("sharding.axes must split both heads and kv_heads, or neither. Give them the same value.")


def spread_model(preparation: Preparation) -> Callable[[], None]:
    plan = preparation.plan
    run = preparation.run
    if run is None or run.mesh is None:
        if run is None and any(size > 1 for size in plan.mesh.sizes().values()):
            raise UsageError(
                "This plan has a mesh of several devices. Call prepare inside `with meshwright.start(plan)`."
            )
        plan.mesh.lay_out(plan, 1)
        warn_of_idle_options(plan.sharding.changed(), "on one device" if run else "outside meshwright.start")
        return lambda: None
    if plan.mesh.model_fields_set and plan.mesh.lay_out(plan, run.mesh.devices).sizes != run.mesh.sizes:
        raise UsageError(
            f"The run was started with the mesh {run.mesh}, and this plan has another. Use one plan for both."
        )
    if differing := [
        key
        for key in ("zero", "offload", "sp_method", "axes", "decode_axes")
        if getattr(plan.sharding, key) != getattr(run.options, key)
    ]:
        raise UsageError(
            f"The run was started with another sharding.{differing[0]}. Give start and prepare the same plan."
        )
    job = Job(preparation.model, plan, run.mesh, run, preparation.whole_rows)
    steps = job.check()
    job.specs  # noqa: B018 - it checks the rules
    job.inventory.warn_of_idle_rules()
    if job.inventory.annotated:
        preparation.half(f"{__name__}.placing").own_shardings(job)  # It checks them.

    def apply() -> None:
        job.model = preparation.model
        del job.inventory, job.placement  # The earlier stages have changed the layers since.
        preparation.half(f"{__name__}.placing").place(job)
        for step in steps:
            step()
        for name, how in job.notes:
            preparation.changed(name, how)
        outside = [axis for axis in outside_axes(job.sizes) if job.sizes[axis] > 1]
        parameters = preparation.backend.parameters(job.model)
        for weight in job.inventory.weights:
            placed = job.placement.placed[weight]
            for path, part, spec in zip(weight.paths, weight.parts, placed.specs, strict=True):
                if outside and path in parameters and path not in job.inventory.annotated:
                    spec = _as_placed(path, parameters[path].value, part.shape, spec, outside)
                own = job.inventory.annotated.get(path)
                preparation.changed(path, describe(spec) if own is None else f"{describe(own)}, as it is annotated")
            if placed.note:
                preparation.left_alone(weight.path, placed.note)

    return apply


def _as_placed(path: str, value: Array, shape: tuple[int, ...], spec: Spec, outside: list[str]) -> Spec:
    """The spec with the outside axes that really split the parameter. Those of the rules must be among them."""
    if tuple(value.shape) != shape:  # Its strategy keeps a plain share.
        return spec
    split = backend(framework_of(value)).spec_of(value)
    found = [[axis for axis in axes if axis in outside] for axes in split]
    for asked, split_by in zip(spec, found, strict=True):
        if missing := [axis for axis in outside_axes(asked) if axis not in split_by]:
            raise UsageError(
                f"The partition rules split {path} over {missing[0]}, and the strategy of that axis did not. "
                "Change sharding.rules."
            )
    return tuple(tuple(dict.fromkeys([*asked, *split_by])) for asked, split_by in zip(spec, found, strict=True))
