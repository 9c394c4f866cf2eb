"""A rule as a `torch.optim.Optimizer`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.adam.torch import load_uncast
from meshwright.arrays import widen
from meshwright.arrays.torch.foreach import Arrays, is_small, update_together
from meshwright.modules.torch import gathered, is_sharded, local, share
from meshwright_train.optimizers.layout import Layout, Tensors
from meshwright_train.optimizers.rule import Rule, statistic_names


class RuleOptimizer(torch.optim.Optimizer):
    """Slots are sharded like their parameters. What a rule couples is gathered, a parameter at a time."""

    #: Multiplies the gradients, after they are widened.
    gradient_scale = 1.0

    def __init__(self, groups: list[dict[str, Any]], rule: Rule, layout: Layout) -> None:
        self._rule = rule
        self._layout = layout
        self._coupled = rule.coupled(layout)
        self._slots = {path: rule.slots(own, path in self._coupled) for path, own in layout.tensors.items()}
        self.slots = tuple(sorted({name for own in self._slots.values() for name in own}))
        self._statistics: dict[str, list[dict[str, Tensor]]] = {}
        super().__init__(groups, {"lr": rule.lr, "weight_decay": 0.0})

    @property
    def kind(self) -> str:
        return self._rule.name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for x in param_group["params"]:
            if (path := self._layout.paths.get(id(x))) is None:
                self.param_groups.pop()
                raise UsageError(f"This {self.kind} was made for other parameters. Make a new one for the whole model.")
            self._statistics[path] = [
                {
                    name: torch.zeros(len(tensors.names), *shape, dtype=_wide(x), device=local(x).device)
                    for name, shape in self._rule.statistics(tensors).items()
                }
                for tensors in self._layout.tensors[path]
            ]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            small: list[tuple[Any, Arrays]] = []
            alike: list[tuple[Any, Arrays]] = []
            for parameter in (each for each in group["params"] if each.grad is not None):
                path = self._layout.paths[id(parameter)]
                weight = local(parameter)
                step, slots = self._next_state(parameter, path)
                if is_small(weight) and path not in self._coupled:
                    small.append(((int(step), *slots), (weight, local(parameter.grad), *slots.values())))
                elif is_small(weight) and not is_sharded(parameter) and (lone := self._lone_tensor(path)):
                    (statistics,) = self._statistics[path]
                    kind = int(step), lone, tuple(slots), tuple(statistics)
                    alike.append((kind, (weight, parameter.grad, *slots.values(), *statistics.values())))
                else:
                    _descend(group, weight, self._direction(parameter, path, step, slots))
            update_together(partial(self._update_joined, group), small)
            update_together(partial(self._update_stacked, group), alike, stacks=True)
        return loss

    def _next_state(self, parameter: Any, path: str) -> tuple[Tensor, dict[str, Tensor]]:
        """The count of steps with this one, and this process's part of the slots."""
        if parameter.grad.is_sparse or parameter.is_complex():
            raise UsageError(f"{self.kind} takes dense, real gradients. Use one of torch's own optimizers.")
        if not (state := self.state[parameter]):
            state |= {name: torch.zeros_like(parameter, dtype=_wide(parameter)) for name in self._slots[path]}
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        return state["step"].add_(1), {name: local(state[name]) for name in self._slots[path]}

    def _advance(self, slots: dict[str, Tensor], gradient: Tensor, step: Tensor) -> Any:
        direction, new = self._rule.advance(slots, widen(gradient) * self.gradient_scale, step)
        _assign(slots, new)
        return direction

    def _update_joined(
        self, group: dict[str, Any], kind: Any, weight: Tensor, gradient: Tensor, *slots: Tensor
    ) -> None:
        count, *names = kind
        step = torch.tensor(count, dtype=torch.float32, device="cpu")
        _descend(group, weight, self._advance(dict(zip(names, slots, strict=True)), gradient, step))

    def _lone_tensor(self, path: str) -> Tensors | None:
        """Without its names, if the parameter is a single tensor of the checkpoint."""
        first, *others = self._layout.tensors[path]
        return None if others or first.stack or first.region else replace(first, path="", names=())

    def _update_stacked(
        self, group: dict[str, Any], kind: Any, weight: Tensor, gradient: Tensor, *state: Tensor
    ) -> None:
        count, lone, slot_names, other_names = kind
        step = torch.tensor(count, dtype=torch.float32, device="cpu")
        slots = dict(zip(slot_names, state, strict=False))
        statistics = {name: x[:, 0] for name, x in zip(other_names, state[len(slots) :], strict=True)}
        stack = replace(lone, stack=(len(weight),))
        direction, (new,) = self._rule.couple_all((stack,), self._advance(slots, gradient, step), [statistics], step)
        _assign(statistics, new)
        _descend(group, weight, direction)

    def _direction(self, parameter: Any, path: str, step: Tensor, slots: dict[str, Tensor]) -> Any:
        direction = self._advance(slots, local(parameter.grad), step)
        if path not in self._coupled:
            return direction
        if is_sharded(parameter):
            local(spread := torch.empty_like(parameter, dtype=direction.dtype)).copy_(direction)
            direction = gathered(spread).to(direction.device)
        direction, statistics = self._rule.couple_all(
            self._layout.tensors[path], direction, self._statistics[path], step
        )
        for former, new in zip(self._statistics[path], statistics, strict=True):
            _assign(former, new)
        return direction[share(parameter)] if is_sharded(parameter) else direction

    def _stacks(self) -> list[dict[str, Any]]:
        return [
            {"value": value, "names": statistic_names(name, tensors)}
            for path, own in self._statistics.items()
            for tensors, statistics in zip(self._layout.tensors[path], own, strict=True)
            for name, value in statistics.items()
        ]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stacks": self._stacks()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_uncast(self, state_dict)
        for own, given in zip(self._stacks(), state_dict.get("stacks", ()), strict=True):
            own["value"].copy_(given["value"])


def _descend(group: dict[str, Any], weight: Tensor, direction: Tensor) -> None:
    weight.copy_(widen(weight) * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _assign(targets: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        targets[name].copy_(value)
