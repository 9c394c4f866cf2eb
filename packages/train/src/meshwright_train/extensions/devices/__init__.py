"""Finds the models in a manager's state, and the backend through which extensions reach their devices."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from meshwright import UsageError, trees
from meshwright.arrays import Array, framework_of, is_array
from meshwright.runtime.run import active
from meshwright_checkpoint.state.kinds import Model, kind_of

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager


class Backend(Protocol):
    """What extensions ask of a framework's devices."""

    NAME: str

    def full_array(self, x: Any, /) -> Any:
        """All shards of an array, without a gradient."""

    def device_of(self, x: Any, /) -> Any:
        """This process's first device that holds a shard of the array."""

    def peak_memory(self, device: Any, /) -> int | None:
        """In bytes, or None if the device does not tell."""

    def matmul_benchmark(self, device: Any, size: int, /) -> Callable[[], Any]:
        """A function that multiplies two square matrices in the fastest float, and waits."""

    def profile(self, folder: Path, name: str, /) -> AbstractContextManager[Any]:
        """Run the framework's profiler, and write its trace under that name."""

    def annotate(self, name: str, /) -> AbstractContextManager[Any]:
        """Mark a span for that profiler."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def backend_for(manager: "Manager") -> Backend:
    """That of the started run, or else of the only framework that is imported, or else of the state's first weight."""
    if active.run is not None:
        return backend(active.run.framework)
    imported = [framework for framework in ("torch", "jax") if framework in sys.modules]
    if len(imported) == 1:
        return backend(imported[0])
    return backend(framework_of(first_weight(manager)))


def models_in(manager: "Manager") -> dict[str, Any]:
    """The modules in the manager's state by their keys, or else the tree under "params"."""
    models = {key: value for key, value in manager.state.items() if isinstance(kind_of(value), Model)}
    if not models and "params" not in manager.state:
        raise UsageError('The manager\'s state has no model. Put a module there, or a tree of arrays under "params".')
    return models or {"params": manager.state["params"]}


def weights_of(model: Any) -> list[Array]:
    """The parameters of a module, frozen ones too, or the arrays of a tree."""
    kind = kind_of(model)
    if isinstance(kind, Model):
        return [kind.arrays[path] for path in kind.trains]
    return [leaf for leaf in trees.flatten(model).values() if is_array(leaf)]


def first_weight(manager: "Manager") -> Array:
    first_model = next(iter(models_in(manager).values()))
    return weights_of(first_model)[0]
