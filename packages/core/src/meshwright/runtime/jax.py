"""A run on one device in JAX."""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.arrays import widen
from meshwright.errors import UsageError
from meshwright.modules.jax import find_device
from meshwright.plan import Plan
from meshwright.runtime.run import Run, clip_factor, loss_in

__all__ = ["JaxRun"]


class JaxRun(Run):
    """A `Run` on one device in JAX, and the base class of one on a mesh.

    Args:
        plan: Its `device` says which.
    """

    framework = "jax"

    def __init__(self, plan: Plan) -> None:
        self.device = find_device(plan.device)

    def shard_batch(self, batch: Any) -> Any:
        def place(x: Any) -> Any:
            if is_dataclass(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSU"):
                raise UsageError(f"The batch has a {type(x).__name__} that JAX cannot take. Pass a pytree of numbers.")
            return self.place(x) if isinstance(x, np.ndarray | jax.Array) else x

        return jax.tree.map(place, dict(batch) if isinstance(batch, UserDict) else batch)

    def replicate(self, tree: Any) -> Any:
        sharding = self.replicated()
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)

    def place(self, x: Any) -> jax.Array:
        """Put one array of a batch on the run's devices.

        Args:
            x: A NumPy or JAX array.
        """
        placed: jax.Array = jax.device_put(x, self.device)
        return placed

    def forward_backward(self, model: Any, micro_batches: Sequence[Any], loss: Callable[[Any, Any], Any]) -> Any:
        def total(model: Any) -> Any:
            results = [loss(model, micro_batch) for micro_batch in micro_batches]
            return sum(map(loss_in, results)), results

        return nnx.grad(total, has_aux=True)(model)

    def pipeline(self, stage: Callable[..., Any], x: Any, by_row: Any, weights: Any, state: Any) -> tuple[Any, Any]:
        """Run stacked layers, whose number `stages` divides. Under `mesh.pp`, micro-batches pass the stages.

        Args:
            stage: `stage(x, by_row, weights, state)` scans some of the layers, and returns the next `x` and `state`.
            x: The hidden states, (batch, length, features).
            by_row: A tree of what else the layers read. An array whose first axis is the batch's is cut as `x` is.
            weights: A tree of arrays whose first axis is the layers'.
            state: Another such tree, which the layers may change.

        Returns:
            The hidden states after all layers, and the state.
        """
        result: tuple[Any, Any] = stage(x, by_row, weights, state)
        return result

    def layer_of(self, stack: Any, index: Any) -> Any:
        """One layer's array, on every device, of a stack that `pipeline` takes.

        Args:
            stack: An array whose first axis is the layers'.
            index: The layer's, which may be traced.
        """
        return stack[index]

    def clip_gradients(self, holder: Any, most: float) -> tuple[Any, jax.Array]:
        square_sums = (jnp.sum(jnp.square(widen(x))) for x in jax.tree.leaves(holder))
        norm = jnp.sqrt(sum(square_sums, jnp.float32(0)))
        factor = clip_factor(norm, most)
        return jax.tree.map(lambda x: (x * factor).astype(x.dtype), holder), norm

    def during_step(self, sharding: Any, *, gradient: bool = False) -> Any:
        """The sharding that a weight, or its gradient, has while a step's micro-batches run. Under ZeRO it differs.

        Args:
            sharding: The weight's sharding between steps.
            gradient: Ask for that of its gradient.
        """
        return sharding

    def replicated(self) -> Any:
        """The sharding of an array that is replicated on all of the run's devices."""
        return jax.sharding.make_single_device_sharding(self.device)
