"""The base of the optimizers whose update rule is written once, against the array API."""

import math
from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.interfaces import Optimizer
from meshwright_train.optimizers.layout import Layout, TensorGroup

Beta = Annotated[float, Field(ge=0, lt=1)]
Arrays = dict[str, Array]


class Rule(Optimizer):
    """An update rule: it turns a gradient into the *direction* that the learning rate multiplies.

    `elementwise_step` works on each process's own shard. For some parameters, `tensorwise_step` then works on whole
    tensors. In both, `step` counts from 1, in f32. A *slot* is state of its parameter's shape, and a *statistic* any
    other state.
    """

    _layout: Layout | None = PrivateAttr(None)

    def for_model(self, model: Any) -> Self:
        bound = self.model_copy()
        bound._layout = Layout.of(model)
        return bound

    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        from meshwright_train.optimizers.torch.rule import RuleOptimizer

        layout = self._layout or Layout.of([parameter for group in groups for parameter in group["params"]])
        return RuleOptimizer(groups, self, layout)

    def for_jax(self, lr: Array, decays: Any) -> Any:
        from meshwright_train.optimizers.jax.rule import transformation

        return transformation(self, self._layout, lr, decays)

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        return math.prod(shape) * max(4, itemsize)

    def tensorwise_paths(self, layout: Layout) -> set[str]:
        """The parameters whose elements depend on one another, and which so take `tensorwise_step`."""
        return set()

    @abstractmethod
    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        """The slots of the parameter that holds these tensors."""

    def statistic_shapes(self, group: TensorGroup) -> dict[str, tuple[int, ...]]:
        """The statistics of one of these tensors, by name."""
        return {}

    @abstractmethod
    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        """The direction, or what `tensorwise_step` makes it from, and the next slots."""

    def tensorwise_step(self, group: TensorGroup, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        """The direction of these tensors, and their next statistics. The stack's axes lead in all arrays."""
        raise NotImplementedError

    def step_groups(
        self, groups: tuple[TensorGroup, ...], x: Array, statistics: list[Arrays], step: Array
    ) -> tuple[Array, list[Arrays]]:
        """Take `tensorwise_step` for each group of one parameter, whose shape `x` has.

        Here each group's statistics have a single leading axis, in the place of the stack's.
        """
        xp = namespace(x)
        direction = xp.zeros_like(x) if groups[0].region else x
        next_statistics = []
        for group, flat in zip(groups, statistics, strict=True):
            stacked = {name: xp.reshape(value, (*group.stack, *value.shape[1:])) for name, value in flat.items()}
            with xp.exact(x):
                group_direction, updated = self.tensorwise_step(group, group.extract(x), stacked, step)
            direction = group.insert(direction, group_direction)
            next_statistics.append({name: xp.reshape(value, flat[name].shape) for name, value in updated.items()})
        return direction, next_statistics


def moving_average(average: Array, value: Array, beta: float) -> Array:
    """One step of an exponential moving average with the decay `beta`."""
    return beta * average + (1 - beta) * value
