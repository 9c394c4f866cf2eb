"""One training step of a user's models, in either framework."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from meshwright import Plan, UsageError, prepare, report
from meshwright.errors import listing
from meshwright.modules import Module, backend_of
from meshwright.preparation import is_prepared
from meshwright.runtime.starting import current
from meshwright_train.step.batches import split
from meshwright_train.triggers import check_amount

Loss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Compilation:
    backend: Any = None
    decompositions: Mapping[Any, Callable[..., Any]] | None = None
    #: In PyTorch, compile each block and the update, and not the whole step.
    by_blocks: bool = False


@dataclass(frozen=True)
class Phase:
    """One backward pass, after which the optimizers of these models step. `prefix` starts its values' names."""

    prefix: str
    models: tuple[str, ...]
    loss: Loss

    @property
    def scale_key(self) -> str:
        """That of its loss scale, if the state has one."""
        return f"{self.prefix}loss_scale"


class Models:
    """One model, or several by name, and the run that they are part of."""

    def __init__(self, model: Module | Mapping[str, Module]) -> None:
        self.is_several = type(model) is dict
        self.by_name: dict[str, Module] = dict(model) if self.is_several else {"model": model}
        if len(backends := {backend_of(each).NAME for each in self.by_name.values()}) != 1:
            raise UsageError("Give at least one model, and all of one framework.")
        self.framework, backend = backends.pop(), backend_of(first := next(iter(self.by_name.values())))
        weight = next(iter(backend.parameters(first).values()), None)
        self.run = current(self.framework, weight and backend.device_of(weight.value))
        self.half: Any = import_module(f"{__name__}.{self.framework}")

    def end_step(self, by_name: Mapping[str, Module]) -> None:
        for name, precision in self.precisions.items():
            precision.end_step(by_name[name])

    def as_given(self, by_name: Mapping[str, Module]) -> Any:
        return dict(by_name) if self.is_several else by_name["model"]

    @property
    def precisions(self) -> dict[str, Any]:
        found = {name: report(model).precision for name, model in self.by_name.items() if is_prepared(model)}
        return {name: precision for name, precision in found.items() if precision is not None}


class Step:
    """Takes a batch, trains on it, and returns the values to report. `state` is what a snapshot must hold.

    `loss(model, batch)` returns a value for each sample or token, a pair of those and booleans that mark which count,
    or their mean. It may also return a dict of such, with "loss" among them. Each is averaged over the whole batch,
    however `micro_batches` and devices split it.

    With a dict of models, `optimizer` is a dict for those that train. `loss` is given the dict of models. If it is a
    dict too, those optimizers take turns in its order. An optimizer that needs a closure gets one.

    `precision` is as a plan's section, for a model that is not prepared. Autocast and loss scaling follow it.
    """

    #: Whether a step that is not finite is skipped without a loss scale too.
    always_checks_finite: ClassVar[bool] = False

    def __init__(
        self,
        model: Module | Mapping[str, Module],
        optimizer: Any,
        loss: Loss | Mapping[str, Loss],
        *,
        precision: str | Mapping[str, Any] | None = None,
        micro_batches: int = 1,
        clip_norm: float | None = None,
    ) -> None:
        self.models = models = Models(model)
        self.micro_batches = check_amount("micro_batches", micro_batches)
        self.clip_norm = clip_norm
        if clip_norm is not None and not 0 < clip_norm <= math.inf:
            raise UsageError(f"clip_norm must be positive, not {clip_norm}. Pass None for no clipping.")
        optimizers = optimizer if models.is_several else {"model": optimizer}
        if type(optimizers) is not dict or not optimizers or optimizers.keys() - models.by_name.keys():
            raise UsageError(f"With several models, pass a dict of optimizers for some of {listing(models.by_name)}.")
        if not isinstance(loss, Mapping):
            self.phases = [Phase("", tuple(optimizers), loss)]
        elif models.is_several and loss.keys() == optimizers.keys():
            self.phases = [Phase(f"{name}_", (name,), own) for name, own in loss.items()]
        else:
            raise UsageError("A dict of losses must have the keys of the dict of optimizers.")
        if precision is not None:
            _set_precision(models, Plan(precision={"name": precision} if isinstance(precision, str) else precision))
        self.optimizers = {name: self._adopt(models.by_name[name], own) for name, own in optimizers.items()}
        self.state: dict[str, Any] = dict(models.by_name)
        self.state |= {
            f"{name}_optimizer" if models.is_several else "optimizer": x for name, x in self.optimizers.items()
        }
        for phase in self.phases:
            scales = (each.first_loss_scale() for each in models.precisions.values())
            if (scale := next(filter(None, scales), None)) is not None:
                self.state[phase.scale_key] = scale
        self._take = models.half.Stepper(self, None)

    def _adopt(self, model: Module, optimizer: Any) -> Any:
        return self.models.half.adopt(model, optimizer)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Train on a batch, which every process passes whole, and return the values to report."""
        values: dict[str, Any] = self._take(split(self.models.run, batch, self.micro_batches))
        return values


def compile_step(
    model: Module | Mapping[str, Module],
    optimizer: Any,
    loss: Loss | Mapping[str, Loss],
    *,
    backend: str | Callable[..., Any] | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    **options: Any,
) -> Any:
    """A `Step` whose forward pass, backward pass and optimizer are one program. The options are its own.

    With None for the optimizer, it is a function of a batch that returns `loss(model, batch)`, with no gradient.
    `backend` is one of `torch.compile`, and `decompositions` maps ATen ops to what replaces them. JAX donates the
    former weights and optimizer state.
    """
    models = Models(model)
    compilation = Compilation(backend, decompositions)
    if models.framework == "jax" and compilation != Compilation():
        raise UsageError("backend and decompositions are for PyTorch, and XLA compiles a JAX step. Remove them.")
    if optimizer is None:
        if options or not callable(loss):
            raise UsageError("With no optimizer, compile_step takes one function, and none of a Step's options.")
        forward = models.half.compile_forward(models, loss, compilation)
        return lambda batch: forward(models.run.shard_batch(batch))
    step = Step(model, optimizer, loss, **options)
    step._take = models.half.Stepper(step, compilation)
    return step


def _set_precision(models: Models, plan: Plan) -> None:
    for name, model in models.by_name.items():
        if is_prepared(model) and report(model).precision != plan.precision:
            raise UsageError(f"{name} is prepared already, with another precision. Put this one into prepare's plan.")
        if not is_prepared(model) and prepare(model, plan) is not model:
            raise UsageError(f"{name} is a single layer, which this precision replaces. Call prepare yourself.")
