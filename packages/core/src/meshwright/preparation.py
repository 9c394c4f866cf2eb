"""`prepare`: applies a plan's transforms to a model, and remembers what they did."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar, cast

from meshwright.descriptions import STAGES
from meshwright.errors import UsageError
from meshwright.modules import Backend, LinearSite, Module, backend_of, linear_sites, output_head, submodule
from meshwright.modules.keys import Key
from meshwright.plan import Plan
from meshwright.registry import registry
from meshwright.runtime.run import active, outside_run

__all__ = ["Note", "Preparation", "Report", "apply_stages", "is_prepared", "prepare", "report"]

_M = TypeVar("_M")


@dataclass(frozen=True)
class Note:
    """What one stage did to a module or parameter, or why it left it alone."""

    stage: str
    name: str
    changed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    """The notes of one `prepare`. Printed, it is a table in which like layers share a line."""

    notes: tuple[Note, ...]
    #: The plan's [precision], for a loop that scales the loss.
    precision: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        lines = Counter(
            (
                note.stage,
                ".".join("*" if part.isdigit() else part for part in note.name.split(".")),
                note.changed,
                note.detail,
            )
            for note in self.notes
        )
        width = max((len(name) for _, name, _, _ in lines), default=0)
        return "\n".join(
            f"{stage:<13} {count:>4} x {name or '(model)':<{width}}  {'' if changed else 'left alone: '}{detail}"
            for (stage, name, changed, detail), count in lines.items()
        )


_REPORT = Key[Report]("report")


@dataclass
class Preparation:
    """What a transform works on.

    `keep_dense` maps the paths of parameters that will train in full to the reason. A transform
    adds to it while it checks the plan, so that the earlier stages leave those parameters alone.
    `whole_rows` says why the model needs each row on one device, if it does. `run` is the started run.
    """

    model: Module
    plan: Plan
    backend: Backend
    device: Any
    has_bf16: bool
    run: Any = None
    whole_rows: str | None = None
    keep_dense: dict[str, str] = field(default_factory=dict)
    stage: str = STAGES[0]
    notes: list[Note] = field(default_factory=list)

    def half(self, package: str) -> Any:
        """The module `torch` or `jax` of a feature's package, whichever this model needs."""
        return import_module(f"{package}.{self.backend.NAME}")

    def changed(self, name: str, how: str) -> None:
        self.notes.append(Note(self.stage, name, True, how))

    def left_alone(self, name: str, why: str) -> None:
        self.notes.append(Note(self.stage, name, False, why))

    def replace(self, path: str, module: Module) -> None:
        """Put `module` in the place of the one at `path`."""
        if path:
            parent, _, name = path.rpartition(".")
            self.backend.set_child(submodule(self.model, parent), name, module)
        else:
            self.model = module

    def body_layers(self, *, head: bool = False) -> tuple[list[LinearSite], dict[str, str]]:
        """The linear layers to quantize or adapt by default, and by path why the other weights are not."""
        parameters = self.backend.parameters(self.model)
        sites = linear_sites(self.model)
        excluded = None if head else output_head(self.model)
        owners = {path: id(site.module) for site in sites for path in site.parameter_paths()}
        users: dict[int, set[int | None]] = {}
        for path, parameter in parameters.items():
            users.setdefault(parameter.identity, set()).add(owners.get(path))
        reasons = dict.fromkeys(parameters.keys() - owners.keys(), "not the weight of a linear layer")
        body = []
        for site in sites:
            paths = site.parameter_paths()
            reason = next((self.keep_dense[path] for path in paths if path in self.keep_dense), None)
            if site.module is excluded:
                reason = "the output head"
            elif any(len(users[parameters[path].identity]) > 1 for path in paths):
                reason = "tied to another weight"
            if reason:
                reasons |= dict.fromkeys(paths, reason)
            else:
                body.append(site)
        return body, {path: reasons[path] for path in parameters if path in reasons}


def prepare(model: _M, plan: Plan) -> _M:
    """Apply the plan to a torch or Flax NNX module, which may be meta or abstract.

    The model is changed in place and returned. Use the result: a model that is itself one linear
    layer is replaced. Every transform checks the plan before any of them changes the model.
    Inside `start`, it is also spread over that run's mesh.
    """
    return apply_stages(model, plan, STAGES)


def apply_stages(model: _M, plan: Plan, stages: Collection[str], *, has_bf16: bool | None = None) -> _M:
    """`prepare`, with only these stages, and for hardware that may not be this machine's."""
    backend = backend_of(model)
    run = active.run
    if not isinstance(plan, Plan):
        raise UsageError(f"prepare takes a Plan, not {type(plan).__name__}. Use Plan(...) or Plan.load(path).")
    if plan.framework not in (None, backend.NAME):
        raise UsageError(f'The plan has framework = "{plan.framework}", but this is a {backend.NAME} model.')
    if is_prepared(model):
        raise UsageError("This model is already prepared. Put all sections in one plan, and prepare a fresh model.")
    if run is not None and run.framework != backend.NAME:
        raise UsageError(
            f"The run was started for {run.framework}, but this is a {backend.NAME} model. "
            f'Give start a plan with framework = "{backend.NAME}".'
        )
    device = _device(model, plan, backend) if run is None else run.device
    preparation = Preparation(
        model, plan, backend, device, backend.has_bf16(device) if has_bf16 is None else has_bf16, run
    )
    entries = sorted(registry().entries("transforms"), key=lambda entry: STAGES.index(entry.description.stage))
    with outside_run():  # Checks try the model out.
        steps = [
            (entry.description.stage, registry().unique("transforms", entry).load()(preparation))
            for entry in entries
            if entry.description.stage in stages and plan.section(entry.description.section) is not None
        ]
    for preparation.stage, step in steps:
        step()
    if plan.device != "auto" or run is not None:
        backend.move(preparation.model, preparation.device)
    _REPORT.set(preparation.model, Report(tuple(preparation.notes), plan.section("precision")))
    return cast(_M, preparation.model)


def report(model: Module) -> Report:
    """What `prepare` did to this model, what it left alone, and why."""
    if not is_prepared(model):
        raise UsageError("This model has no report. Pass the one that prepare returned.")
    return _REPORT.of(model)


def is_prepared(model: Module) -> bool:
    return _REPORT.get(model) is not None


def _device(model: Module, plan: Plan, backend: Backend) -> Any:
    """With device = "auto", a model that has weights stays where they are."""
    if plan.device == "auto":
        for parameter in backend.parameters(model).values():
            if not backend.is_abstract(parameter.value) and (device := backend.device_of(parameter.value)):
                return device
    return backend.find_device(plan.device)
