"""A step in PyTorch."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.modules.torch import is_sharded
from meshwright.runtime.run import clip_factor
from meshwright.runtime.torch import TorchRun
from meshwright_train.optimizers.torch.scheduled import parameters_of
from meshwright_train.step import Compilation, Phase, Step
from meshwright_train.step.batches import Accumulated, MicroBatch, Sums, at_least_one, loss_pair, means
from meshwright_train.step.torch.compiling import CompiledUpdate, Traced, bare_update, compile_blocks, run_as_step
from meshwright_train.step.torch.forward import compile_forward, evaluation_context, forward_pass
from meshwright_train.step.torch.graphs import GraphedBackward

__all__ = ["Stepper", "adopt_optimizer", "compile_forward", "evaluation_context"]


def adopt_optimizer(model: Any, optimizer: Any) -> Any:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"A torch model needs a torch.optim.Optimizer, and no {type(optimizer).__name__}.")
    return optimizer


class Stepper:
    """Takes a `Step`, eagerly or compiled.

    Compiled, a phase is one graph. With a loss scale it is two, between which the host decides whether to skip. On a
    mesh, each block and the update are compiled apart.

    Attributes:
        graphs: If it is set, it runs the micro-batches that have a `kind` and a known count.
    """

    def __init__(self, step: Step, compilation: Compilation | None) -> None:
        self._step = step
        self._models = step.models
        self._run = cast(TorchRun, step.models.run)
        self._parameters = [parameter for model in self._models.by_name.values() for parameter in model.parameters()]
        self._is_compiled = compilation is not None
        self._updates: dict[str, Callable[[], Any]] = {
            name: optimizer.step for name, optimizer in step.optimizers.items()
        }
        self._compiled_steps: dict[Phase, Traced] = {}
        self._compiled_passes: dict[Phase, Traced] = {}
        self.graphs: GraphedBackward | None = None
        for phase in step.phases:
            self._check_optimizers(phase)
        if compilation is not None:
            self._compile(compilation)

    def __call__(self, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for phase in self._step.phases:
            optimizer = self._optimizers(phase)[0]
            lr = float(optimizer.param_groups[0]["lr"]) * getattr(optimizer, "factor", 1.0)
            phase_values = self._train_phase(phase, micro_batches) | {"lr": lr}
            values |= {phase.prefix + name: value for name, value in phase_values.items()}
        self._models.end_step(self._models.by_name)
        return values

    def accumulate(self, phase: Phase, micro_batches: list[MicroBatch], count: int | None = None) -> Accumulated:
        """Replace the gradients by those of these micro-batches. `count` is that of the loss's terms, if known."""
        loss_scale = self._step.state.get(phase.scale_key)
        scale = 1.0 if loss_scale is None else float(loss_scale.value)
        return self._accumulate(phase, micro_batches, scale, count)

    def apply(self, phase: Phase, accumulated: Accumulated) -> dict[str, Any]:
        """Unscale and clip the gradients, and update. Returns the values to report."""
        if not (self._has_loss_scale(phase) or self._step.always_checks_finite):
            values = self._unscale_and_clip(phase, accumulated)
            self._update(phase)
            return values
        values = means(accumulated.sums)
        values["grad_norm"], factor = self._norm_and_factor(phase, accumulated)
        outcome = torch.stack([values["loss"], values["grad_norm"], factor])
        if not self.skips_on_device(phase):
            return values | self._update_or_skip_on_host(phase, outcome.cpu())
        self._run.scale_gradients(self._gradients(phase), factor)
        with _fused_skipping(self._optimizers(phase), ~outcome.isfinite().all()):
            self._update(phase)
        return values

    def skips_on_device(self, phase: Phase) -> bool:
        """Whether a step that is not finite is skipped without the host's waiting for it.

        Only torch's fused Adam can do that, and a loss scale is adjusted on the host.
        """
        if self._run.device.type == "cpu" or self._run.mesh is not None:
            return False
        if self._is_compiled or self._has_loss_scale(phase):
            return False
        return all(_is_fused_adam(optimizer) for optimizer in self._optimizers(phase))

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        for optimizer in self._step.optimizers.values():
            optimizer.zero_grad()

    def _compile(self, compilation: Compilation) -> None:
        for name, optimizer in self._step.optimizers.items():
            self._updates[name] = CompiledUpdate(optimizer, compilation).step
        modules = list(self._models.by_name.values())
        if self._run.mesh is not None or compilation.by_blocks:
            for model in modules:
                compile_blocks(model, compilation)
            return
        for phase in self._step.phases:
            if self._has_loss_scale(phase):
                self._compiled_passes[phase] = Traced(partial(self._traced_passes, phase), compilation, modules)
            else:
                whole_step = partial(self._traced_step, phase)
                self._compiled_steps[phase] = Traced(whole_step, compilation, modules, self._optimizers(phase))

    def _train_phase(self, phase: Phase, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        optimizers = self._optimizers(phase)
        batches = [micro_batch.batch for micro_batch in micro_batches]
        if phase in self._compiled_steps:
            self.clear_gradients()
            values: dict[str, Any] = run_as_step(optimizers, partial(self._compiled_steps[phase], batches))
            return values
        if _needs_closure(optimizers[0]):
            return self._step_with_closure(phase, optimizers[0], micro_batches)
        if phase in self._compiled_passes:
            return self.apply(phase, self._accumulate_compiled(phase, batches))
        return self.apply(phase, self.accumulate(phase, micro_batches))

    def _step_with_closure(self, phase: Phase, optimizer: Any, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        """The optimizer may evaluate the loss several times. The values of the first are reported."""
        evaluations: list[dict[str, Any]] = []

        def closure() -> Any:
            values = self._unscale_and_clip(phase, self.accumulate(phase, micro_batches))
            evaluations.append(values)
            return values["loss"]

        optimizer.step(closure)
        return evaluations[0]

    def _accumulate(
        self, phase: Phase, micro_batches: list[MicroBatch], scale: Any, count: int | None = None
    ) -> Accumulated:
        """Without the count, each micro-batch is divided by the first one's, which the factor then corrects."""
        self.clear_gradients()
        forward = partial(forward_pass, self._models, phase.loss)
        divisor: Any = count or None

        def weighted_loss(_: Any, micro_batch: MicroBatch) -> dict[str, Any]:
            nonlocal divisor
            sums = forward(micro_batch)
            if divisor is None:
                divisor = at_least_one(loss_pair(sums)[1].detach())
            return {"loss": loss_pair(sums)[0] * (scale / divisor), "sums": sums}

        if self.graphs is not None and count and all(micro_batch.kind is not None for micro_batch in micro_batches):
            all_sums = [self.graphs(forward, micro_batch, scale / count) for micro_batch in micro_batches]
        else:
            trained = self._models.as_given({name: self._models.by_name[name] for name in phase.models})
            results = self._run.forward_backward(trained, micro_batches, weighted_loss)
            all_sums = [result["sums"] for result in results]
        total = _add_sums(all_sums)
        if count or len(micro_batches) == 1:
            return Accumulated(total, 1 / scale)
        correction = at_least_one(all_sums[0]["loss"][1]) / at_least_one(total["loss"][1])
        return Accumulated(total, correction / scale)

    def _accumulate_compiled(self, phase: Phase, batches: list[Any]) -> Accumulated:
        scale = torch.as_tensor(self._step.state[phase.scale_key].value).to(self._run.device)
        sums, factor, gradients = self._compiled_passes[phase](batches, scale)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return Accumulated(sums, factor)

    @torch.no_grad()
    def _norm_and_factor(self, phase: Phase, accumulated: Accumulated) -> tuple[Tensor, Tensor]:
        """The norm of the mean loss's gradient, and what multiplies the gradients to unscale and clip them."""
        norm = self._run.squared_norm(self._gradients(phase)).sqrt() * accumulated.factor
        return norm, clip_factor(norm, self._step.clip_norm or math.inf) * accumulated.factor

    def _unscale_and_clip(self, phase: Phase, accumulated: Accumulated) -> dict[str, Any]:
        """Returns the values to report."""
        values = means(accumulated.sums)
        factor = accumulated.factor
        if self._step.clip_norm is not None:
            values["grad_norm"], factor = self._norm_and_factor(phase, accumulated)
        self._run.scale_gradients(self._gradients(phase), factor)
        return values

    def _update_or_skip_on_host(self, phase: Phase, outcome: Tensor) -> dict[str, Any]:
        """`outcome` has the loss, the norm and the gradients' factor, on the host. Returns the values to report."""
        loss, grad_norm, factor = outcome
        values: dict[str, Any] = {"loss": loss, "grad_norm": grad_norm}
        is_finite = bool(outcome.isfinite().all())
        if is_finite:
            with ExitStack() as stack:
                for optimizer in self._optimizers(phase):
                    self._scale_gradients(optimizer, float(factor), stack)
                self._update(phase)
        if self._has_loss_scale(phase):
            loss_scale = self._step.state[phase.scale_key].adjust(is_finite)
            self._step.state[phase.scale_key] = loss_scale
            values["loss_scale"] = float(loss_scale.value)
        if not is_finite:
            values["skipped"] = True
        return values

    def _scale_gradients(self, optimizer: Any, factor: float, until: ExitStack) -> None:
        gradients = _gradients_of(optimizer)
        if hasattr(optimizer, "gradient_scale") and any(gradient.itemsize < 4 for gradient in gradients):
            optimizer.gradient_scale = factor  # It widens them first. In f16, unscaled gradients would vanish.
        elif factor not in (0, 1) and self._scales_as_it_updates(optimizer, gradients):
            optimizer.grad_scale = torch.tensor(1 / factor, dtype=torch.float32)  # As torch's `GradScaler` does.
            until.callback(delattr, optimizer, "grad_scale")
        else:
            self._run.scale_gradients(gradients, factor)

    def _scales_as_it_updates(self, optimizer: Any, gradients: list[Tensor]) -> bool:
        """On a CPU, that saves a pass over the gradients."""
        is_plain = self._run.mesh is None and not self._is_compiled and type(optimizer) is torch.optim.AdamW
        is_f32_on_cpu = all(gradient.is_cpu and gradient.dtype == torch.float32 for gradient in gradients)
        return is_plain and is_f32_on_cpu and _is_fused_adam(optimizer)

    def _update(self, phase: Phase) -> None:
        for name in phase.models:
            self._updates[name]()

    def _traced_passes(self, phase: Phase, batches: list[Any], scale: Tensor) -> Any:
        accumulated = self._accumulate(phase, [MicroBatch(batch) for batch in batches], scale)
        return accumulated.sums, accumulated.factor, [parameter.grad for parameter in self._parameters]

    def _traced_step(self, phase: Phase, batches: list[Any]) -> dict[str, Any]:
        accumulated = self.accumulate(phase, [MicroBatch(batch) for batch in batches])
        values = self._unscale_and_clip(phase, accumulated)
        for optimizer in self._optimizers(phase):
            bare_update(optimizer, clips=True)
        self.clear_gradients()
        return values

    def _optimizers(self, phase: Phase) -> list[Any]:
        return [self._step.optimizers[name] for name in phase.models]

    def _gradients(self, phase: Phase) -> list[Tensor]:
        return [gradient for optimizer in self._optimizers(phase) for gradient in _gradients_of(optimizer)]

    def _has_loss_scale(self, phase: Phase) -> bool:
        return phase.scale_key in self._step.state

    def _check_optimizers(self, phase: Phase) -> None:
        for optimizer in self._optimizers(phase):
            if _needs_closure(optimizer):
                self._check_closure(phase, optimizer)
            if self._is_compiled and getattr(optimizer, "accumulate", 1) > 1:
                raise UsageError("A compiled step updates at every call. Pass it micro_batches, and drop accumulate.")

    def _check_closure(self, phase: Phase, optimizer: Any) -> None:
        obstacles = {
            "a compiled step": self._is_compiled,
            "a loss scale": self._has_loss_scale(phase),
            "clip_norm": self._step.clip_norm is not None,
            "sharded weights": any(map(is_sharded, parameters_of(optimizer))),
            "a loss that another optimizer shares": len(phase.models) > 1,
        }
        for obstacle, is_present in obstacles.items():
            if is_present:
                raise UsageError(
                    f"{type(optimizer).__name__} tries the loss itself, which does not work with {obstacle}. "
                    "Do without that, or use another optimizer."
                )


def _add_sums(all_sums: list[Sums]) -> Sums:
    if len(all_sums) == 1:
        return all_sums[0]
    return {name: torch.stack([sums[name] for sums in all_sums]).sum(0) for name in all_sums[0]}


def _gradients_of(optimizer: Any) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


def _is_fused_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Adam) and bool(optimizer.defaults["fused"])


@contextmanager
def _fused_skipping(optimizers: list[Any], must_skip: Tensor) -> Iterator[None]:
    """Tell fused optimizers whether to skip, as torch's `GradScaler` does."""
    try:
        for optimizer in optimizers:
            optimizer.found_inf = must_skip.float()
        yield
    finally:
        for optimizer in optimizers:
            del optimizer.found_inf


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
