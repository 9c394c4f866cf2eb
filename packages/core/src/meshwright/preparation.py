"""`prepare`: applies a plan's transforms to a model, and reports what they did."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from meshwright.descriptions import STAGES
from meshwright.errors import UsageError
from meshwright.modules import LABELS, Backend, LinearSite, Module, backend_of, linear_sites, output_head, submodule
from meshwright.modules.keys import Key
from meshwright.plan import Plan
from meshwright.registry import registry
from meshwright.runtime.run import Run, active, outside_run

__all__ = ["IS_CONDITIONAL", "Note", "Preparation", "Report", "apply_stages", "is_prepared", "prepare", "report"]

_M = TypeVar("_M")

#: Marks a module that a pass may skip on some ranks, or call several times, as it does a vision tower.
IS_CONDITIONAL = Key[bool]("is_conditional")


@dataclass(frozen=True)
class Note:
    """One entry of a report: what a stage did to a module or parameter, or why it left it alone.

    Attributes:
        stage: The stage of `prepare`, such as "adapters".
        name: The module's or parameter's path. The empty one is the model's.
        changed: False if it was left alone.
        detail: What was done, or why not.
    """

    stage: str
    name: str
    changed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    """The report of one `prepare`. Printed, it is a table in which like layers share a line.

    Attributes:
        notes: Its entries, in the order in which they were made.
    """

    notes: tuple[Note, ...]
    #: The plan's [precision], for a loop that scales the loss.
    precision: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        counts = Counter(replace(note, name=_with_wildcards(note.name)) for note in self.notes)
        width = max((len(note.name) for note in counts), default=0)
        lines = []
        for note, count in counts.items():
            detail = note.detail if note.changed else f"left alone: {note.detail}"
            lines.append(f"{note.stage:<13} {count:>4} x {note.name or '(model)':<{width}}  {detail}")
        return "\n".join(lines)


def _with_wildcards(name: str) -> str:
    """The name with * for each index of a layer."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


_REPORT = Key[Report]("report")


@dataclass
class Preparation:
    """What a transform works on: one model on its way through `prepare`.

    Attributes:
        model: The torch or NNX module.
        plan: The whole plan.
        backend: The modules' backend for the model's framework.
        device: Where the model will be.
        has_bf16: Whether that device has bf16 matmuls.
        run: The started run, or None outside `start`.
        needs_full_sequence: Why the model needs each sequence on one device, so that `sp` cannot work, or None.
        needs_all_blocks: Why it needs all its blocks on one device, so that `pp` cannot work, or None.
        keep_dense: By path, why a parameter will train in full. A transform adds to it while it checks the plan, so
            that the earlier stages leave those parameters alone.
        exempt: By stage and then by path, why that stage must leave a parameter alone, whatever its patterns match.
        train_in_full: The paths of parameters that train in full beside an adapter, though [lora] does not name them.
        absent: The paths of the model's parts that are only in its files. A pattern may name one, to leave it out.
        stage: The stage that is checking the plan, or is at work.
        notes: The report so far.
    """

    model: Module
    plan: Plan
    backend: Backend
    device: Any
    has_bf16: bool
    run: Run | None = None
    needs_full_sequence: str | None = None
    needs_all_blocks: str | None = None
    keep_dense: dict[str, str] = field(default_factory=dict)
    exempt: dict[str, dict[str, str]] = field(default_factory=dict)
    train_in_full: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)
    stage: str = STAGES[0]
    notes: list[Note] = field(default_factory=list)

    def changed(self, name: str, detail: str) -> None:
        """Report that the current stage has changed something.

        Args:
            name: The path of a module or a parameter.
            detail: What was done to it.
        """
        self.notes.append(Note(self.stage, name, True, detail))

    def left_alone(self, name: str, reason: str) -> None:
        """Report that the current stage has left something as it was.

        Args:
            name: The path of a module or a parameter.
            reason: Why.
        """
        self.notes.append(Note(self.stage, name, False, reason))

    def replace(self, path: str, module: Module) -> None:
        """Replace a module of the model.

        Args:
            path: The old module's path. The empty one replaces the model itself.
            module: The new module.
        """
        if path:
            parent, _, name = path.rpartition(".")
            self.backend.set_child(submodule(self.model, parent), name, module)
        else:
            self.model = module

    def exempt_paths(self) -> dict[str, str]:
        """By path, why the current stage must leave a parameter alone."""
        return self.exempt.get(self.stage, {})

    def linear_sites(self) -> list[LinearSite]:
        """The linear layers that the current stage's patterns may select."""
        left_out = self.exempt_paths().keys() | self.train_in_full
        return [site for site in linear_sites(self.model) if left_out.isdisjoint(site.parameter_paths())]

    def body_layers(self, *, head: bool = False) -> tuple[list[LinearSite], dict[str, str]]:
        """The linear layers to quantize or adapt by default: not the head, nor tied, exempt or `keep_dense` ones.

        Args:
            head: Count the output head too, unless it is tied or a scorer's.

        Returns:
            Those layers, and by path why each other parameter is left out.
        """
        parameters = self.backend.parameters(self.model)
        sites = linear_sites(self.model)
        excluded = None if head and LABELS.own(self.model) is None else output_head(self.model)
        owners = {path: id(site.module) for site in sites for path in site.parameter_paths()}
        # By a parameter's identity, the linear layers that use it, and None for any other module.
        users: dict[int, set[int | None]] = {}
        for path, parameter in parameters.items():
            users.setdefault(parameter.identity, set()).add(owners.get(path))
        reasons = dict.fromkeys(parameters.keys() - owners.keys(), "not the weight of a linear layer")
        left_out = self.keep_dense | self.exempt_paths()
        body = []
        for site in sites:
            paths = site.parameter_paths()
            reason = next((left_out[path] for path in paths if path in left_out), None)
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
    """Apply a plan to a model: swap in kernels, quantize, add adapters, cast, set up gradient checkpointing, and shard.

    Every transform checks the plan before any of them changes the model.

    Args:
        model: A torch or Flax NNX module, which may be meta or abstract. It is changed in place.
        plan: Its sections say what to do. Inside `start`, the model is also sharded over that run's mesh.

    Returns:
        The model. Use this result: a model that is itself one linear layer is replaced.
    """
    return apply_stages(model, plan, STAGES)


def apply_stages(model: _M, plan: Plan, stages: Collection[str], *, has_bf16: bool | None = None) -> _M:
    """Do only some stages of `prepare`, for hardware that may not be this machine's.

    Args:
        model: As in `prepare`.
        plan: As in `prepare`.
        stages: The names of the stages to run, as `descriptions.Transform` lists them, or of single transforms.
        has_bf16: Whether to take the device to have bf16 matmuls. By default it is asked.
    """
    backend = backend_of(model)
    run = active.run
    _check_arguments(model, plan, backend, run)
    device = _device(model, plan, backend) if run is None else run.device
    if has_bf16 is None:
        has_bf16 = backend.has_bf16(device)
    preparation = Preparation(model, plan, backend, device, has_bf16, run)
    with outside_run():  # Checks try the model out.
        steps = _check_transforms(preparation, stages)
    for stage, step in steps:
        preparation.stage = stage
        step()
    if plan.device != "auto" or run is not None:
        backend.move(preparation.model, preparation.device)
    _REPORT.set(preparation.model, Report(tuple(preparation.notes), plan.section("precision")))
    return cast(_M, preparation.model)


def _check_arguments(model: Module, plan: Plan, backend: Backend, run: Run | None) -> None:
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


def _check_transforms(preparation: Preparation, stages: Collection[str]) -> list[tuple[str, Callable[[], None]]]:
    """Let each transform that the plan calls for check it. Returns their stages and their work, in order."""
    plan = preparation.plan
    entries = sorted(registry().entries("transforms"), key=lambda entry: STAGES.index(entry.description.stage))
    steps = []
    for entry in entries:
        transform = entry.description
        if not {transform.stage, transform.name}.isdisjoint(stages) and plan.section(transform.section) is not None:
            preparation.stage = transform.stage
            check = registry().unique("transforms", entry).load()
            steps.append((transform.stage, check(preparation)))
    return steps


def report(model: Module) -> Report:
    """The report of what `prepare` did to a model, what it left alone, and why. Print it for a table.

    Args:
        model: What `prepare` returned.
    """
    if not is_prepared(model):
        raise UsageError("This model has no report. Pass the one that prepare returned.")
    return _REPORT.of(model)


def is_prepared(model: Module) -> bool:
    """Whether a model has been through `prepare`.

    Args:
        model: A torch or NNX module.
    """
    return _REPORT.get(model) is not None


def _device(model: Module, plan: Plan, backend: Backend) -> Any:
    """With device = "auto", a model that has weights stays where they are."""
    if plan.device == "auto":
        for parameter in backend.parameters(model).values():
            if backend.is_abstract(parameter.value):
                continue
            if device := backend.device_of(parameter.value):
                return device
    return backend.find_device(plan.device)
