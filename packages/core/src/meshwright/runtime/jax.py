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
    framework = "jax"

    def __init__(self, plan: Plan) -> None:
        self.device = find_device(plan.device)

    def shard_batch(self, batch: Any) -> Any:
        def place(x: Any) -> Any:
            if is_dataclass(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSU"):
                raise UsageError(f"The batch has a {type(x).__name__} that JAX cannot take. Pass a pytree of numbers.")
            return self.place(x) if isinstance(x, np.ndarray | jax.Array) else x

        return jax.tree.map(place, dict(batch) if isinstance(batch, UserDict) else batch)

    def place(self, x: Any) -> jax.Array:
        placed: jax.Array = jax.device_put(x, self.device)
        return placed

    def clip_gradients(self, holder: Any, most: float) -> tuple[Any, jax.Array]:
        norm = jnp.sqrt(sum((jnp.sum(jnp.square(widen(x))) for x in jax.tree.leaves(holder)), jnp.float32(0)))
        factor = clip_factor(norm, most)
        return jax.tree.map(lambda x: (x * factor).astype(x.dtype), holder), norm

    def during_step(self, sharding: Any, *, gradient: bool = False) -> Any:
        """Where a weight that is stored like this, or its gradient, lies while a step's micro-batches run."""
        return sharding

    def replicated(self) -> Any:
        return jax.sharding.make_single_device_sharding(self.device)


RUN = JaxRun
