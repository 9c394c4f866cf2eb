"""What the optimizers that are written against the array API share."""

import math
from abc import abstractmethod
from importlib import import_module
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.interfaces import Optimizer
from meshwright_train.optimizers.layout import Layout, Tensors

Beta = Annotated[float, Field(ge=0, lt=1)]
Arrays = dict[str, Array]


class Rule(Optimizer):
    """A step is `advance` on each process's own elements, and then for some parameters `couple` on whole tensors.

    `step` counts from 1, in f32. A *slot* is state of its parameter's shape, and a *statistic* any other.
    """

    _layout: Layout | None = PrivateAttr(None)

    def for_model(self, model: Any) -> Self:
        bound = self.model_copy()
        bound._layout = Layout.of(model)
        return bound

    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        layout = self._layout or Layout.of([parameter for group in groups for parameter in group["params"]])
        return import_module(f"{__package__}.torch.rule").RuleOptimizer(groups, self, layout)

    def for_jax(self, lr: Array, decays: Any) -> Any:
        return import_module(f"{__package__}.jax.rule").transformation(self, self._layout, lr, decays)

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        return math.prod(shape) * max(4, itemsize)

    def coupled(self, layout: Layout) -> set[str]:
        """The paths whose elements depend on one another."""
        return set()

    @abstractmethod
    def slots(self, tensors: tuple[Tensors, ...], is_coupled: bool) -> tuple[str, ...]: ...

    def statistics(self, tensors: Tensors) -> dict[str, tuple[int, ...]]:
        """Their shapes, for one tensor."""
        return {}

    @abstractmethod
    def advance(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        """The direction, or what `couple` makes it from, and the next slots."""

    def couple(self, tensors: Tensors, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        """The direction of these tensors, and their next statistics. The stack's axes lead in all arrays."""
        raise NotImplementedError

    def couple_all(
        self, own: tuple[Tensors, ...], whole: Array, statistics: list[Arrays], step: Array
    ) -> tuple[Array, list[Arrays]]:
        """For one parameter. Here each statistic has one leading axis."""
        xp = namespace(whole)
        results = []
        direction = xp.zeros_like(whole) if own[0].region else whole
        for tensors, flat in zip(own, statistics, strict=True):
            stacked = {name: xp.reshape(x, (*tensors.stack, *x.shape[1:])) for name, x in flat.items()}
            with xp.exact(whole):
                part, new = self.couple(tensors, tensors.cut(whole), stacked, step)
            direction = tensors.put(direction, part)
            results.append({name: xp.reshape(x, flat[name].shape) for name, x in new.items()})
        return direction, results


def statistic_names(name: str, tensors: Tensors) -> tuple[str, ...]:
    return tuple(f"{name}/{each}" for each in tensors.names)
