"""The contenders in JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint

from meshwright_checkpoint.bench.contenders import Contender, State, ours

_orbax: Any = orbax.checkpoint


def contenders(values: State) -> dict[str, Contender]:
    host = jax.devices("cpu")[0]
    state = {name: jnp.array(value, device=host) for name, value in values.items()}
    checkpointer = _orbax.StandardCheckpointer()
    into_old_memory = jax.jit(lambda old, new: jax.tree.map(jnp.copy, new), donate_argnums=0, keep_unused=True)

    def target() -> State:
        ready: State = jax.block_until_ready(jax.tree.map(jnp.ones_like, state))
        return ready

    def begin(folder: Path) -> Callable[[], object]:
        checkpointer.save(folder, state)
        return checkpointer.wait_until_finished  # type: ignore[no-any-return]

    def load(folder: Path, into: State) -> State:
        loaded: State = jax.block_until_ready(checkpointer.restore(folder, into))
        return loaded

    def copy(into: State) -> None:
        jax.block_until_ready(into_old_memory(into, state))

    return {
        "Orbax": Contender(lambda folder: begin(folder)(), target, load, begin),
        "meshwright, jax": ours(state, target, copy, jax.block_until_ready),
    }
