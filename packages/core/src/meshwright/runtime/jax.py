"""A run on one device in JAX."""

from collections import UserDict
from dataclasses import is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.arrays import widen
from meshwright.errors import UsageError
from meshwright.modules.jax import find_device
from meshwright.plan import Plan
from meshwright.runtime.run import Run, clip_factor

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
