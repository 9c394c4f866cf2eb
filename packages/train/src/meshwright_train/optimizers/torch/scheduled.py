"""Accumulation, clipping and a schedule around any torch optimizer."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from meshwright.interfaces import Optimizer
from meshwright.modules.torch import local
from meshwright.runtime.starting import current
from meshwright_train.optimizers.factory import ACCUMULATED, CALLS, RATE, torch_groups
from meshwright_train.optimizers.layout import Layout


def scheduled(model: Any, options: Optimizer, layout: Layout, factors: Any, accumulate: int) -> "Scheduled":
    return Scheduled(options.for_torch(torch_groups(model, options, layout)), options, factors, accumulate)


def bare_step(optimizer: torch.optim.Optimizer) -> None:
    """Its step, without the hooks."""
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Scheduled(torch.optim.Optimizer):
    """The groups hold the full rate, which the schedule multiplies. So torch's own schedulers work on top of it."""

    def __init__(self, inner: torch.optim.Optimizer, options: Optimizer, factors: Any, accumulate: int) -> None:
        super().__init__([{"params": parameters_of(inner)}], inner.defaults)
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state
        self.kind = options.name
        self.accumulate = accumulate
        self._clip_norm = options.clip_norm
        self._factors = factors
        self._run = current("torch", local(parameters_of(inner)[0]).device)
        self._calls = 0
        self.own_slots = (ACCUMULATED,) * (accumulate > 1)
        self._sums = self._new_sums(parameters_of(inner))

    @property
    def updates(self) -> int:
        return self._calls // self.accumulate

    @property
    def is_accumulating(self) -> bool:
        return bool(self._calls % self.accumulate)

    @property
    def factor(self) -> float:
        """The schedule's, for the next update."""
        return float(self._factors[min(self.updates, len(self._factors) - 1)])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not hasattr(self, "inner"):  # The base class's constructor calls it.
            super().add_param_group(param_group)
            return
        self.inner.add_param_group(param_group)
        self._sums |= self._new_sums(self.param_groups[-1]["params"])

    def _new_sums(self, parameters: list[Any]) -> dict[Any, Any]:
        if self.accumulate == 1:
            return {}
        return {x: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in parameters}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rates = [group["lr"] for group in self.param_groups]
        gradients = {x: x.grad for x in self._sums}
        for x, total in self._sums.items():
            if x.grad is not None:
                local(total).add_(local(x.grad), alpha=1 / self.accumulate)
        if (self._calls + 1) % self.accumulate == 0:
            try:
                for group in self.param_groups:
                    group["lr"] = group["lr"] * self.factor
                for x, total in self._sums.items():
                    x.grad = total.to(x.dtype)
                self.clip()
                bare_step(self.inner)
            finally:
                for group, rate in zip(self.param_groups, rates, strict=True):
                    group["lr"] = rate
                for x, total in self._sums.items():
                    x.grad = gradients[x]
                    total.zero_()
        self._calls += 1
        return loss

    def clip(self) -> None:
        if self._clip_norm and (gradients := [x.grad for x in parameters_of(self) if x.grad is not None]):
            self._run.clip(gradients, self._clip_norm)

    def state_dict(self) -> dict[str, Any]:
        state = self.inner.state_dict()
        for number, x in enumerate(parameters_of(self)):
            if x in self._sums:
                state["state"][number] = state["state"].get(number, {}) | {ACCUMULATED: self._sums[x]}
        own = {CALLS: (self._calls, torch.int32), RATE: (float(self.param_groups[0]["lr"]), torch.float32)}
        stacks = [{"value": torch.tensor([x], dtype=dtype), "names": (name,)} for name, (x, dtype) in own.items()]
        return state | {"stacks": [*stacks, *state.get("stacks", ())]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        calls, rate, *stacks = state_dict["stacks"]
        held = {number: dict(own) for number, own in state_dict["state"].items()}
        sums = {x: held[number].pop(ACCUMULATED) for number, x in enumerate(parameters_of(self)) if x in self._sums}
        self._calls = int(calls["value"])
        # Before the first update, only a state from JAX has anything.
        held = {number: own for number, own in held.items() if own and self.updates}
        self.inner.load_state_dict(state_dict | {"state": held, "stacks": stacks})
        self.param_groups = self.inner.param_groups
        self.state = self.inner.state
        for x, total in sums.items():
            self._sums[x].copy_(total)
        if not math.isclose(float(rate["value"]), float(self.param_groups[0]["lr"]), rel_tol=1e-6):
            for group in self.param_groups:
                group["lr"] = float(rate["value"])
