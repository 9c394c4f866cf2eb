"""Orbax and our store, on JAX arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint

from meshwright_checkpoint.bench.baselines import Checkpointer, State, our_store

_orbax: Any = orbax.checkpoint


def checkpointers(values: State) -> dict[str, Checkpointer]:
    host = jax.devices("cpu")[0]
    state = {name: jnp.array(value, device=host) for name, value in values.items()}
    checkpointer = _orbax.StandardCheckpointer()
    into_old_memory = jax.jit(lambda old, new: jax.tree.map(jnp.copy, new), donate_argnums=0, keep_unused=True)

    def make_target() -> State:
        ready: State = jax.block_until_ready(jax.tree.map(jnp.ones_like, state))
        return ready

    def start_save(folder: Path) -> Callable[[], object]:
        checkpointer.save(folder, state)
        return checkpointer.wait_until_finished  # type: ignore[no-any-return]

    def save(folder: Path) -> None:
        wait = start_save(folder)
        wait()

    def load(folder: Path, target: State) -> State:
        loaded: State = jax.block_until_ready(checkpointer.restore(folder, target))
        return loaded

    def copy(target: State) -> None:
        jax.block_until_ready(into_old_memory(target, state))

    return {
        "Orbax": Checkpointer(save, make_target, load, start_save),
        "meshwright, jax": our_store(state, make_target, copy, jax.block_until_ready),
    }
