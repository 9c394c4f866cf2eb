"""Gradient accumulation, clipping and a schedule around any torch optimizer."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from meshwright.interfaces import Optimizer
from meshwright.modules.torch import local
from meshwright.runtime.starting import current_run
from meshwright_train.optimizers.factory import ACCUMULATED, CALLS, LEARNING_RATE, torch_groups
from meshwright_train.optimizers.layout import Layout
from meshwright_train.optimizers.torch import state_dtype


def make_scheduled(model: Any, options: Optimizer, layout: Layout, factors: Any, accumulate: int) -> "Scheduled":
    inner = options.for_torch(torch_groups(model, options, layout))
    return Scheduled(inner, options, factors, accumulate)


def bare_step(optimizer: torch.optim.Optimizer) -> None:
    """Take an optimizer's step, without its hooks."""
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Scheduled(torch.optim.Optimizer):
    """Wraps an optimizer, whose groups and state it shares.

    The groups hold the full rate, which the schedule multiplies. So torch's own schedulers work on top of it.

    Args:
        inner: The optimizer.
        options: Give its name and `clip_norm`.
        factors: The schedule's factor for each update. The last one stays.
        accumulate: The number of calls of `step` in one update.
    """

    def __init__(self, inner: torch.optim.Optimizer, options: Optimizer, factors: Any, accumulate: int) -> None:
        parameters = parameters_of(inner)
        super().__init__([{"params": parameters}], inner.defaults)
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state
        self.accumulate = accumulate
        # A checkpoint reads these two.
        self.kind = options.name
        self.own_slots = (ACCUMULATED,) if accumulate > 1 else ()
        self._clip_norm = options.clip_norm
        self._factors = factors
        self._run = current_run("torch", local(parameters[0]).device)
        self._calls = 0
        #: By parameter, its gradients since the last update. Empty without gradient accumulation.
        self._accumulators = self._zero_accumulators(parameters)

    @property
    def updates(self) -> int:
        """The number of real updates so far."""
        return self._calls // self.accumulate

    @property
    def is_accumulating(self) -> bool:
        """Whether the last call only accumulated."""
        return bool(self._calls % self.accumulate)

    @property
    def factor(self) -> float:
        """The schedule's factor for the next update."""
        return float(self._factors[min(self.updates, len(self._factors) - 1)])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not hasattr(self, "inner"):  # The base class's constructor calls it.
            super().add_param_group(param_group)
            return
        self.inner.add_param_group(param_group)
        self._accumulators |= self._zero_accumulators(self.param_groups[-1]["params"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for parameter, accumulator in self._accumulators.items():
            if parameter.grad is not None:
                local(accumulator).add_(local(parameter.grad), alpha=1 / self.accumulate)
        if (self._calls + 1) % self.accumulate == 0:
            self._update()
        self._calls += 1
        return loss

    def clip(self) -> None:
        """Clip the gradients' global norm, if the options ask for that."""
        if not self._clip_norm:
            return
        if gradients := [parameter.grad for parameter in parameters_of(self) if parameter.grad is not None]:
            self._run.clip(gradients, self._clip_norm)

    def state_dict(self) -> dict[str, Any]:
        state_dict = self.inner.state_dict()
        states = state_dict["state"]
        for index, parameter in enumerate(parameters_of(self)):
            if parameter in self._accumulators:
                states[index] = states.get(index, {}) | {ACCUMULATED: self._accumulators[parameter]}
        rate = float(self.param_groups[0]["lr"])
        stacks = [
            {"value": torch.tensor([self._calls], dtype=torch.int32), "names": (CALLS,)},
            {"value": torch.tensor([rate], dtype=torch.float32), "names": (LEARNING_RATE,)},
            *state_dict.get("stacks", ()),
        ]
        return state_dict | {"stacks": stacks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        calls_stack, rate_stack, *inner_stacks = state_dict["stacks"]
        states = {index: dict(state) for index, state in state_dict["state"].items()}
        accumulated = {}
        for index, parameter in enumerate(parameters_of(self)):
            if parameter in self._accumulators:
                accumulated[parameter] = states[index].pop(ACCUMULATED)
        self._calls = int(calls_stack["value"])
        # Before the first update, only a state from JAX has anything.
        inner_states = {index: state for index, state in states.items() if state and self.updates}
        self.inner.load_state_dict(state_dict | {"state": inner_states, "stacks": inner_stacks})
        self.param_groups = self.inner.param_groups
        self.state = self.inner.state
        for parameter, gradient in accumulated.items():
            self._accumulators[parameter].copy_(gradient)
        rate = float(rate_stack["value"])
        if not math.isclose(rate, float(self.param_groups[0]["lr"]), rel_tol=1e-6):
            for group in self.param_groups:
                group["lr"] = rate

    def _zero_accumulators(self, parameters: list[Any]) -> dict[Any, Any]:
        if self.accumulate == 1:
            return {}
        return {parameter: torch.zeros_like(parameter, dtype=state_dtype(parameter)) for parameter in parameters}

    def _update(self) -> None:
        """Step the inner optimizer at the scheduled rate, on the accumulated gradients, and then put both back."""
        rates = [group["lr"] for group in self.param_groups]
        gradients = {parameter: parameter.grad for parameter in self._accumulators}
        try:
            for group in self.param_groups:
                group["lr"] = group["lr"] * self.factor
            for parameter, accumulator in self._accumulators.items():
                parameter.grad = None if parameter.is_meta else accumulator.to(parameter.dtype)
            self.clip()
            bare_step(self.inner)
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate
            for parameter, accumulator in self._accumulators.items():
                parameter.grad = gradients[parameter]
                accumulator.zero_()
