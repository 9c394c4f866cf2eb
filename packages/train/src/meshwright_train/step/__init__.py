"""One training step of a user's models, in either framework."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from meshwright import Plan, Run, UsageError, prepare, report
from meshwright.errors import listing
from meshwright.interfaces import LossScale
from meshwright.modules import Module, backend_of
from meshwright.preparation import is_prepared
from meshwright.runtime.starting import current_run
from meshwright_train.step.batches import MicroBatch, split_batch
from meshwright_train.triggers import check_amount

#: A function of the model, or the dict of models, and a batch.
Loss = Callable[[Any, Any], Any]
#: Gives a context in evaluation mode, whose value is the function from a micro-batch to its sums.
EvaluationContext = Callable[[], AbstractContextManager[Callable[[MicroBatch], Any]]]
#: Turns what a `Loss` returned for a micro-batch into its sums, as `sums_and_counts` does.
Reduce = Callable[[Run, Any, MicroBatch], Any]


@dataclass(frozen=True)
class Compilation:
    """How a step is compiled. The fields are for PyTorch.

    Attributes:
        backend: That of `torch.compile`. None is inductor.
        decompositions: Maps ATen ops to what replaces them.
        by_blocks: Whether to compile each block and the update, and not the whole step.
    """

    backend: Any = None
    decompositions: Mapping[Any, Callable[..., Any]] | None = None
    by_blocks: bool = False


@dataclass(frozen=True)
class Phase:
    """One backward pass, after which some optimizers step. A step has several if its optimizers take turns.

    Attributes:
        prefix: Starts the names of the values that it reports.
        models: The names of the models whose optimizers step.
        loss: What is differentiated.
    """

    prefix: str
    models: tuple[str, ...]
    loss: Loss

    @property
    def scale_key(self) -> str:
        """The key of its loss scale in the step's state, if that has one."""
        return f"{self.prefix}loss_scale"


class Backend(Protocol):
    """How a framework takes a step."""

    @property
    def Stepper(self) -> Callable[["Step", Compilation | None], Any]:
        """The class whose instances train on a list of micro-batches, and return the values to report."""

    def adopt_optimizer(self, model: Any, optimizer: Any, /) -> Any:
        """The optimizer in the form that the stepper takes. One of another framework is refused."""

    def compile_forward(self, models: "Models", function: Loss, compilation: Compilation, /) -> Callable[[Any], Any]:
        """`function` as a compiled function of a batch, with no gradient."""

    def evaluation_context(self, models: "Models", function: Loss, reduce: Reduce, /) -> EvaluationContext:
        """How to evaluate `function`, leaving the models' modes as they were."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


class Models:
    """One model, or several by name, and the run that they are part of. A single one is named "model"."""

    def __init__(self, model: Module | Mapping[str, Module]) -> None:
        self.is_several = type(model) is dict
        self.by_name: dict[str, Module] = dict(model) if self.is_several else {"model": model}
        frameworks = {backend_of(module).NAME for module in self.by_name.values()}
        if len(frameworks) != 1:
            raise UsageError("Give at least one model, and all of one framework.")
        self.framework = frameworks.pop()
        first_model = next(iter(self.by_name.values()))
        self.run: Run = current_run(self.framework, _device_of(first_model))
        self.backend = backend(self.framework)

    def end_step(self, by_name: Mapping[str, Module]) -> None:
        """Tell each model's precision that a step has ended. `by_name` has the models, or their traced copies."""
        for name, precision in self.precisions.items():
            precision.end_step(by_name[name])

    @contextmanager
    def evaluating(self, context: EvaluationContext) -> Iterator[Callable[[MicroBatch], Any]]:
        """Enter a backend's evaluation context, in which no precision updates its statistics."""
        with ExitStack() as stack:
            for precision in self.precisions.values():
                stack.enter_context(precision.evaluating())
            yield stack.enter_context(context())

    def as_given(self, by_name: Mapping[str, Module]) -> Any:
        """The models as the loss function takes them: a dict, or the single one."""
        return dict(by_name) if self.is_several else by_name["model"]

    @property
    def precisions(self) -> dict[str, Any]:
        """By name, the precision of each model that was prepared with one."""
        prepared = {name: report(model).precision for name, model in self.by_name.items() if is_prepared(model)}
        return {name: precision for name, precision in prepared.items() if precision is not None}


class Step:
    """A training step, with gradient accumulation, mixed precision and clipping. Call it with each batch.

    Its attribute `state` is what a snapshot must hold.

    Args:
        model: A torch or NNX module, or a dict of them by name.
        optimizer: A torch optimizer, an optax transformation or an `nnx.Optimizer`. With a dict of models, a dict for
            those that train. One that needs a closure gets it.
        loss: `loss(model, batch)` returns a value for each sample or token, a pair of those and a boolean loss mask,
            or their mean. It may also return a dict of such, with "loss" among them. Each is averaged over the global
            batch, however micro-batches and devices split it. With a dict of models, it is given that dict. If it is
            a dict too, the optimizers take turns in its order.
        precision: As a plan's section, for a model that is not prepared. Autocast and loss scaling follow it.
        micro_batches: For gradient accumulation, into how many each batch is split along its first axis.
        clip_norm: The largest global norm of the gradients, which is then reported as `grad_norm`.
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
        models = Models(model)
        self.models = models
        self.micro_batches = check_amount("micro_batches", micro_batches)
        if clip_norm is not None and not 0 < clip_norm <= math.inf:
            raise UsageError(f"clip_norm must be positive, not {clip_norm}. Pass None for no clipping.")
        self.clip_norm = clip_norm
        optimizers = _optimizers_by_name(models, optimizer)
        self.phases = _phases(models, optimizers, loss)
        if precision is not None:
            _set_precision(models, precision)
        self.optimizers = {name: self._adopt(models.by_name[name], given) for name, given in optimizers.items()}
        self.state: dict[str, Any] = dict(models.by_name)
        for name, adopted in self.optimizers.items():
            key = f"{name}_optimizer" if models.is_several else "optimizer"
            self.state[key] = adopted
        for phase in self.phases:
            if (loss_scale := _initial_loss_scale(models)) is not None:
                self.state[phase.scale_key] = loss_scale
        self._stepper = models.backend.Stepper(self, None)

    def _adopt(self, model: Module, optimizer: Any) -> Any:
        return self.models.backend.adopt_optimizer(model, optimizer)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Train on a batch, and return the values to report.

        Args:
            batch: A tree of arrays. Every process passes the whole global batch.
        """
        values: dict[str, Any] = self._stepper(split_batch(self.models.run, batch, self.micro_batches))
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
    """Compile a `Step`, so that its forward pass, backward pass and optimizer are one program.

    JAX donates the former weights and optimizer state.

    Args:
        model: As for a `Step`.
        optimizer: As for a `Step`, or None to compile only the forward pass.
        loss: As for a `Step`.
        backend: In PyTorch, that of `torch.compile`. By default, inductor.
        decompositions: In PyTorch, maps ATen ops to what replaces them.
        **options: The other arguments of `Step`.

    Returns:
        The `Step`. With no optimizer, a function of a batch that returns `loss(model, batch)`, with no gradient.
    """
    models = Models(model)
    compilation = Compilation(backend, decompositions)
    if models.framework == "jax" and compilation != Compilation():
        raise UsageError("backend and decompositions are for PyTorch, and XLA compiles a JAX step. Remove them.")
    if optimizer is None:
        if options or not callable(loss):
            raise UsageError("With no optimizer, compile_step takes one function, and none of a Step's options.")
        forward = models.backend.compile_forward(models, loss, compilation)
        return lambda batch: forward(models.run.shard_batch(batch))
    step = Step(model, optimizer, loss, **options)
    step._stepper = models.backend.Stepper(step, compilation)
    return step


def _device_of(model: Module) -> Any:
    """That of its first parameter, or None if it has none."""
    modules = backend_of(model)
    parameter = next(iter(modules.parameters(model).values()), None)
    return None if parameter is None else modules.device_of(parameter.value)


def _optimizers_by_name(models: Models, optimizer: Any) -> dict[str, Any]:
    optimizers = optimizer if models.is_several else {"model": optimizer}
    if type(optimizers) is not dict or not optimizers or optimizers.keys() - models.by_name.keys():
        raise UsageError(f"With several models, pass a dict of optimizers for some of {listing(models.by_name)}.")
    return optimizers


def _phases(models: Models, optimizers: dict[str, Any], loss: Loss | Mapping[str, Loss]) -> list[Phase]:
    if not isinstance(loss, Mapping):
        return [Phase("", tuple(optimizers), loss)]
    if not models.is_several or loss.keys() != optimizers.keys():
        raise UsageError("A dict of losses must have the keys of the dict of optimizers.")
    return [Phase(f"{name}_", (name,), function) for name, function in loss.items()]


def _set_precision(models: Models, precision: str | Mapping[str, Any]) -> None:
    plan = Plan(precision={"name": precision} if isinstance(precision, str) else precision)
    for name, model in models.by_name.items():
        if is_prepared(model):
            if report(model).precision != plan.precision:
                raise UsageError(
                    f"{name} is prepared already, with another precision. Put this one into prepare's plan."
                )
        elif prepare(model, plan) is not model:
            raise UsageError(f"{name} is a single layer, which this precision replaces. Call prepare yourself.")


def _initial_loss_scale(models: Models) -> LossScale | None:
    """That of the first model whose precision scales the loss."""
    for precision in models.precisions.values():
        loss_scale: LossScale | None = precision.first_loss_scale()
        if loss_scale is not None:
            return loss_scale
    return None
