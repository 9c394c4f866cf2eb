"""A step in PyTorch."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.modules.torch import has_bf16, is_sharded
from meshwright.runtime.run import clip_factor
from meshwright_train.optimizers.torch.scheduled import parameters_of
from meshwright_train.step import Compilation, Loss, Models, Phase, Step
from meshwright_train.step.batches import Accumulated, Part, Sums, at_least_one, loss_in, mean, weigh
from meshwright_train.step.torch.compiling import CompiledUpdate, Traced, bare_update, compile_blocks, stepping
from meshwright_train.step.torch.graphs import GraphedBackward, backward


def adopt(model: Any, optimizer: Any) -> Any:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"A torch model needs a torch.optim.Optimizer, and no {type(optimizer).__name__}.")
    return optimizer


class Stepper:
    """Compiled, it is one graph. With a loss scale the host must decide between two, and on a mesh between blocks."""

    def __init__(self, step: Step, compilation: Compilation | None) -> None:
        self._step = step
        self._models = step.models
        self._run = step.models.run
        self._parameters = [x for model in self._models.by_name.values() for x in model.parameters()]
        self._updates: dict[str, Callable[[], Any]] = {name: it.step for name, it in step.optimizers.items()}
        self._whole: dict[Phase, Traced] = {}
        self._passes: dict[Phase, Traced] = {}
        self._is_compiled = compilation is not None
        self.graphs: GraphedBackward | None = None
        for phase in step.phases:
            self._check(phase, is_compiled=self._is_compiled)
        if compilation is None:
            return
        self._updates = {name: CompiledUpdate(it, compilation).step for name, it in step.optimizers.items()}
        modules = list(self._models.by_name.values())
        if self._run.mesh is not None or compilation.by_blocks:
            for model in modules:
                compile_blocks(model, compilation)
            return
        for phase in step.phases:
            if phase.scale_key in step.state:
                self._passes[phase] = Traced(partial(self._traced_passes, phase), compilation, modules)
            else:
                self._whole[phase] = Traced(partial(self._traced_step, phase), compilation, modules, self._of(phase))

    def __call__(self, parts: list[Part]) -> dict[str, Any]:
        values = {phase.prefix + name: x for phase in self._step.phases for name, x in self._take(phase, parts).items()}
        self._models.end_step(self._models.by_name)
        return values

    def accumulate(self, phase: Phase, parts: list[Part], count: int | None = None) -> Accumulated:
        """Replace the gradients by those of these micro-batches. `count` is that of the loss's terms, if known."""
        scale = self._step.state.get(phase.scale_key)
        return self._accumulate(phase, parts, 1.0 if scale is None else float(scale.value), count)

    def apply(self, phase: Phase, accumulated: Accumulated) -> dict[str, Any]:
        """Unscale, clip and update. Gives the values to report."""
        state = self._step.state
        optimizers = self._of(phase)
        if phase.scale_key not in state and not self._step.always_checks_finite:
            values = self._rescale(phase, accumulated)
            self._update(phase)
            return values
        values = {name: mean(pair) for name, pair in accumulated.sums.items()}
        values["grad_norm"], factor = self._norm_and_factor(phase, accumulated)
        outcome = torch.stack([values["loss"], values["grad_norm"], factor])
        if self.skips_on_device(phase):
            self._run.scale_gradients(_gradients_of(optimizers), factor)
            with _fused_skipping(optimizers, ~outcome.isfinite().all()):
                self._update(phase)
            return values
        values["loss"], values["grad_norm"], factor = outcome = outcome.cpu()
        if is_finite := bool(outcome.isfinite().all()):
            for optimizer in optimizers:
                self._scale_gradients(optimizer, float(factor))
            self._update(phase)
        if phase.scale_key in state:
            scale = state[phase.scale_key] = state[phase.scale_key].adjust(is_finite)
            values["loss_scale"] = float(scale.value)
        return values if is_finite else values | {"skipped": True}

    def skips_on_device(self, phase: Phase) -> bool:
        """Only torch's fused Adam can, and a loss scale is adjusted on the host."""
        if self._run.device.type == "cpu" or self._run.mesh is not None or phase.scale_key in self._step.state:
            return False
        are_fused = all(isinstance(it, torch.optim.Adam) and it.defaults["fused"] for it in self._of(phase))
        return are_fused and not self._is_compiled

    def forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        for optimizer in self._step.optimizers.values():
            optimizer.zero_grad()

    def _take(self, phase: Phase, parts: list[Part]) -> dict[str, Any]:
        optimizers = self._of(phase)
        batches = [part.batch for part in parts]
        rate = {"lr": float(optimizers[0].param_groups[0]["lr"]) * getattr(optimizers[0], "factor", 1.0)}
        if phase in self._whole:
            self.forget_gradients()
            found: dict[str, Any] = stepping(optimizers, partial(self._whole[phase], batches))
            return found | rate
        if _needs_closure(optimizers[0]):
            tried: list[dict[str, Any]] = []

            def closure() -> Any:
                tried.append(self._rescale(phase, self.accumulate(phase, parts)))
                return tried[-1]["loss"]

            optimizers[0].step(closure)
            return tried[0] | rate
        if phase not in self._passes:
            return self.apply(phase, self.accumulate(phase, parts)) | rate
        scale = torch.as_tensor(self._step.state[phase.scale_key].value).to(self._run.device)
        sums, factor, gradients = self._passes[phase](batches, scale)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return self.apply(phase, Accumulated(sums, factor)) | rate

    def _accumulate(self, phase: Phase, parts: list[Part], scale: Any, count: int | None = None) -> Accumulated:
        """Without the count, each micro-batch is divided by the first's, which the factor then mends."""
        self.forget_gradients()
        found: list[Sums] = []

        def weight_of(own: Sums) -> Any:
            return scale / (count or at_least_one(loss_in(found[0] if found else own)[1].detach()))

        for number, part in enumerate(parts, 1):
            with ExitStack() as stack:
                for name in phase.models:
                    stack.enter_context(self._run.accumulating(self._models.by_name[name], more=number < len(parts)))
                measure = partial(_measure, self._models, phase.loss)
                if self.graphs is not None and part.kind is not None and count:
                    found.append(self.graphs(measure, part, scale / count))
                else:
                    found.append(backward(measure(part), weight_of))
        sums = (
            found[0] if len(found) == 1 else {name: torch.stack([it[name] for it in found]).sum(0) for name in found[0]}
        )
        if count or len(parts) == 1:
            return Accumulated(sums, 1 / scale)
        return Accumulated(sums, at_least_one(found[0]["loss"][1]) / at_least_one(sums["loss"][1]) / scale)

    @torch.no_grad()
    def _norm_and_factor(self, phase: Phase, accumulated: Accumulated) -> tuple[Tensor, Tensor]:
        """The norm of the mean loss's gradient, and what multiplies the gradients to unscale and clip them."""
        norm = self._run.squared_norm(_gradients_of(self._of(phase))).sqrt() * accumulated.factor
        return norm, clip_factor(norm, self._step.clip_norm or math.inf) * accumulated.factor

    def _rescale(self, phase: Phase, accumulated: Accumulated) -> dict[str, Any]:
        """Unscale and clip the gradients, and give the values to report."""
        values = {name: mean(pair) for name, pair in accumulated.sums.items()}
        factor = accumulated.factor
        if self._step.clip_norm is not None:
            values["grad_norm"], factor = self._norm_and_factor(phase, accumulated)
        self._run.scale_gradients(_gradients_of(self._of(phase)), factor)
        return values

    def _scale_gradients(self, optimizer: Any, factor: float) -> None:
        gradients = _gradients_of([optimizer])
        if hasattr(optimizer, "gradient_scale") and any(x.itemsize < 4 for x in gradients):
            optimizer.gradient_scale = factor  # It widens them first. In f16, unscaled gradients would vanish.
        else:
            self._run.scale_gradients(gradients, factor)

    def _update(self, phase: Phase) -> None:
        for name in phase.models:
            self._updates[name]()

    def _traced_passes(self, phase: Phase, batches: list[Any], scale: Tensor) -> Any:
        accumulated = self._accumulate(phase, list(map(Part, batches)), scale)
        return accumulated.sums, accumulated.factor, [parameter.grad for parameter in self._parameters]

    def _traced_step(self, phase: Phase, batches: list[Any]) -> dict[str, Any]:
        values = self._rescale(phase, self.accumulate(phase, list(map(Part, batches))))
        for optimizer in self._of(phase):
            bare_update(optimizer, clips=True)
        self.forget_gradients()
        return values

    def _of(self, phase: Phase) -> list[Any]:
        return [self._step.optimizers[name] for name in phase.models]

    def _check(self, phase: Phase, *, is_compiled: bool) -> None:
        for optimizer in self._of(phase):
            obstacles = {
                "a compiled step": is_compiled,
                "a loss scale": phase.scale_key in self._step.state,
                "clip_norm": self._step.clip_norm is not None,
                "sharded weights": any(map(is_sharded, parameters_of(optimizer))),
                "a loss that another optimizer shares": len(phase.models) > 1,
            }
            if _needs_closure(optimizer) and (found := [what for what, is_there in obstacles.items() if is_there]):
                raise UsageError(
                    f"{type(optimizer).__name__} tries the loss itself, which does not work with {found[0]}. "
                    "Do without that, or use another optimizer."
                )
            if is_compiled and getattr(optimizer, "accumulate", 1) > 1:
                raise UsageError("A compiled step updates at every call. Pass it micro_batches, and drop accumulate.")


def compile_forward(models: Models, function: Loss, compilation: Compilation) -> Callable[[Any], Any]:
    def forward(batch: Any) -> Any:
        with torch.no_grad(), _autocast(models):
            return function(models.as_given(models.by_name), batch)

    if models.run.mesh is None:
        return Traced(forward, compilation, list(models.by_name.values()))
    for model in models.by_name.values():
        compile_blocks(model, compilation)
    return forward


def measurer(models: Models, function: Loss) -> Any:
    """A context in evaluation mode, which gives the function from a part to its sums."""

    @contextmanager
    def evaluating() -> Iterator[Callable[[Part], Any]]:
        modes = [(module, module.training) for model in models.by_name.values() for module in model.modules()]
        try:
            for model in models.by_name.values():
                model.eval()
            with torch.no_grad():
                yield partial(_measure, models, function)
        finally:
            for module, mode in modes:  # Parents first, since each sets all below it.
                module.train(mode)

    return evaluating


def _measure(models: Models, function: Loss, part: Part) -> Sums:
    with _autocast(models):
        result = function(models.as_given(models.by_name), part.batch)
    return weigh(models.run, result, part)


def _gradients_of(optimizers: list[Any]) -> list[Tensor]:
    return [x.grad for optimizer in optimizers for x in parameters_of(optimizer) if x.grad is not None]


@contextmanager
def _fused_skipping(optimizers: list[Any], skips: Tensor) -> Iterator[None]:
    """As torch's `GradScaler` tells a fused optimizer."""
    try:
        for optimizer in optimizers:
            optimizer.found_inf = skips.float()
        yield
    finally:
        for optimizer in optimizers:
            del optimizer.found_inf


def _autocast(models: Models) -> Any:
    """A prepared model has its own, and this is for the rest of the loss."""
    device = models.run.device
    dtypes = {each.policy(has_bf16=has_bf16(device)).compute for each in models.precisions.values()}
    is_half = dtypes in ({"float16"}, {"bfloat16"}) and len(models.precisions) == len(models.by_name)
    return torch.autocast(device.type, getattr(torch, dtypes.pop())) if is_half else ExitStack()


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
