"""A rule as a `torch.optim.Optimizer`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.adam.torch import load_uncast
from meshwright.arrays import widen
from meshwright.arrays.torch.foreach import Arrays, is_small, update_together
from meshwright.modules.torch import gathered, is_sharded, local, shard_index
from meshwright_train.optimizers.layout import Layout, TensorGroup
from meshwright_train.optimizers.torch import state_dtype

if TYPE_CHECKING:
    from meshwright_train.optimizers.rule import Rule


class RuleOptimizer(torch.optim.Optimizer):
    """Slots are sharded like their parameters. For a tensorwise step, one parameter at a time is gathered."""

    #: Multiplies the gradients, after they are widened.
    gradient_scale = 1.0

    def __init__(self, param_groups: list[dict[str, Any]], rule: "Rule", layout: Layout) -> None:
        self._rule = rule
        self._layout = layout
        self._tensorwise_paths = rule.tensorwise_paths(layout)
        self._slot_names = {
            path: rule.slot_names(groups, path in self._tensorwise_paths) for path, groups in layout.tensors.items()
        }
        #: The names of all slots, by which a checkpoint takes over optax's.
        self.slots = tuple(sorted({name for names in self._slot_names.values() for name in names}))
        #: By a parameter's path, the statistics of each of its groups of tensors.
        self._statistics: dict[str, list[dict[str, Tensor]]] = {}
        super().__init__(param_groups, {"lr": rule.lr, "weight_decay": 0.0})

    @property
    def kind(self) -> str:
        """The rule's name, which a checkpoint records."""
        return self._rule.name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            path = self._layout.paths.get(id(parameter))
            if path is None:
                self.param_groups.pop()
                raise UsageError(f"This {self.kind} was made for other parameters. Make a new one for the whole model.")
            self._statistics[path] = [self._zero_statistics(parameter, group) for group in self._layout.tensors[path]]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for param_group in self.param_groups:
            self._step_param_group(param_group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stacks": self._stacks()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_uncast(self, state_dict)
        for stack, saved in zip(self._stacks(), state_dict.get("stacks", ()), strict=True):
            stack["value"].copy_(saved["value"])

    def _zero_statistics(self, parameter: Tensor, group: TensorGroup) -> dict[str, Tensor]:
        return {
            name: torch.zeros(len(group.names), *shape, dtype=state_dtype(parameter), device=local(parameter).device)
            for name, shape in self._rule.statistic_shapes(group).items()
        }

    def _step_param_group(self, param_group: dict[str, Any]) -> None:
        """Small parameters are updated together: concatenated, or for a tensorwise step stacked."""
        to_concatenate: list[tuple[Any, Arrays]] = []
        to_stack: list[tuple[Any, Arrays]] = []
        for parameter in param_group["params"]:
            if parameter.grad is None:
                continue
            path = self._layout.paths[id(parameter)]
            weight = local(parameter)
            step, slots = self._begin_step(parameter, path)
            if is_small(weight) and path not in self._tensorwise_paths:
                kind: Any = (int(step), *slots)
                to_concatenate.append((kind, (weight, local(parameter.grad), *slots.values())))
            elif is_small(weight) and not is_sharded(parameter) and self._is_single_tensor(path):
                (group,) = self._layout.tensors[path]
                (statistics,) = self._statistics[path]
                unnamed_group = replace(group, path="", names=())  # So that those of one shape are equal.
                kind = (int(step), unnamed_group, tuple(slots), tuple(statistics))
                to_stack.append((kind, (weight, parameter.grad, *slots.values(), *statistics.values())))
            else:
                _descend(param_group, weight, self._direction(parameter, path, step, slots))
        update_together(partial(self._update_concatenated, param_group), to_concatenate)
        update_together(partial(self._update_stacked, param_group), to_stack, stacks=True)

    def _begin_step(self, parameter: Any, path: str) -> tuple[Tensor, dict[str, Tensor]]:
        """Count a step of the parameter. Returns that count, and this process's shard of the slots."""
        if parameter.grad.is_sparse or parameter.is_complex():
            raise UsageError(f"{self.kind} takes dense, real gradients. Use one of torch's own optimizers.")
        state = self.state[parameter]
        if not state:
            for name in self._slot_names[path]:
                state[name] = torch.zeros_like(parameter, dtype=state_dtype(parameter))
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        step = state["step"].add_(1)
        return step, {name: local(state[name]) for name in self._slot_names[path]}

    def _is_single_tensor(self, path: str) -> bool:
        """Whether the parameter is one whole tensor of the checkpoint."""
        first, *others = self._layout.tensors[path]
        return not (others or first.stack or first.region)

    def _elementwise_step(self, slots: dict[str, Tensor], gradient: Tensor, step: Tensor) -> Any:
        """It changes the slots in place."""
        direction, next_slots = self._rule.elementwise_step(slots, widen(gradient) * self.gradient_scale, step)
        _assign(slots, next_slots)
        return direction

    def _update_concatenated(
        self, param_group: dict[str, Any], kind: Any, weight: Tensor, gradient: Tensor, *state: Tensor
    ) -> None:
        count, *slot_names = kind
        step = torch.tensor(count, dtype=torch.float32, device="cpu")
        slots = dict(zip(slot_names, state, strict=True))
        _descend(param_group, weight, self._elementwise_step(slots, gradient, step))

    def _update_stacked(
        self, param_group: dict[str, Any], kind: Any, weight: Tensor, gradient: Tensor, *state: Tensor
    ) -> None:
        count, group, slot_names, statistic_names = kind
        step = torch.tensor(count, dtype=torch.float32, device="cpu")
        slots = dict(zip(slot_names, state, strict=False))
        # Each parameter's statistics have a leading axis of one tensor, whose place the new stack takes.
        statistics = {name: x[:, 0] for name, x in zip(statistic_names, state[len(slots) :], strict=True)}
        stacked_group = replace(group, stack=(len(weight),))
        direction = self._elementwise_step(slots, gradient, step)
        direction, (next_statistics,) = self._rule.step_groups((stacked_group,), direction, [statistics], step)
        _assign(statistics, next_statistics)
        _descend(param_group, weight, direction)

    def _direction(self, parameter: Any, path: str, step: Tensor, slots: dict[str, Tensor]) -> Any:
        """This process's shard of the direction of a parameter that is updated by itself."""
        direction = self._elementwise_step(slots, local(parameter.grad), step)
        if path not in self._tensorwise_paths:
            return direction
        if is_sharded(parameter):
            sharded = torch.empty_like(parameter, dtype=direction.dtype)
            local(sharded).copy_(direction)
            direction = gathered(sharded).to(direction.device)
        statistics = self._statistics[path]
        direction, next_statistics = self._rule.step_groups(self._layout.tensors[path], direction, statistics, step)
        for targets, values in zip(statistics, next_statistics, strict=True):
            _assign(targets, values)
        return direction[shard_index(parameter)] if is_sharded(parameter) else direction

    def _stacks(self) -> list[dict[str, Any]]:
        """The statistics, as a checkpoint holds them."""
        stacks = []
        for path, statistics_by_group in self._statistics.items():
            where = {"holders": self._layout.holders[path]} if path in self._layout.holders else {}
            for group, statistics in zip(self._layout.tensors[path], statistics_by_group, strict=True):
                stacks += [
                    {"value": value, "names": group.statistic_names(name), **where}
                    for name, value in statistics.items()
                ]
        return stacks


def _descend(param_group: dict[str, Any], weight: Tensor, direction: Tensor) -> None:
    """Decay the weight, and move it against the direction."""
    lr = param_group["lr"]
    weight.copy_(widen(weight) * (1 - lr * param_group["weight_decay"]) - lr * direction)


def _assign(targets: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        targets[name].copy_(value)
