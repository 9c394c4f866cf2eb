"""The engine for JAX with offload: the optimizer's state is on the host, and is updated a layer at a time."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshwright import UsageError
from meshwright.files.host_arrays import Host, prefetch, release_pages
from meshwright.modules.jax import parameters
from meshwright.modules.jax.offloaded import Offloaded, is_offloaded
from meshwright.runtime.run import clip_factor
from meshwright_train.finetune.engine.jax.engine import JaxEngine, Program
from meshwright_train.finetune.engine.tasks import Inputs
from meshwright_train.optimizers.layout import Layout
from meshwright_train.step.batches import Accumulated, means
from meshwright_train.step.jax.passes import widened


class OffloadingJaxEngine(JaxEngine):
    """`params` has only those that train on the device. The backward pass adds the others' gradients on the host.

    The optimizer's state has the tree that it has without offload, so checkpoints are the same.
    """

    @property
    def runs_ahead(self) -> bool:
        return False

    @property
    def _keeps_gradients(self) -> bool:
        return False

    def new_optimizer(self) -> Any:
        self.reload()
        trained = {path: item.value for path, item in parameters(self.model).items() if item.trainable}
        self._offloaded: dict[str, Offloaded] = {path: x for path, x in trained.items() if is_offloaded(x)}
        self._clear_gradients()
        self._options = self.plan.optimizer.for_model(self.model)
        self._decaying = Layout.of(self.model).decaying(self._options)
        self._jitted_update_of = jax.jit(self._update_of, static_argnums=0, donate_argnums=1)
        shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in (self.params | self._offloaded).items()}
        host = Host(self.plan.sharding.offload_folder)
        # One element of each parameter shows how its state starts.
        first_state = self._initial_state({path: jnp.zeros((1,) * len(x.shape), x.dtype) for path, x in shapes.items()})

        def allocate(keys: Any, leaf: Any, first: Any) -> Any:
            if not leaf.ndim:
                return first
            if leaf.shape != getattr(shapes.get(_last_key(keys)), "shape", None) or np.any(first):
                raise UsageError(f"In JAX, offload cannot split the state of {self._options.name}. Use adamw.")
            return host.zeros(leaf.shape, leaf.dtype)

        return jax.tree.map_with_path(allocate, jax.eval_shape(self._initial_state, shapes), first_state)

    def compile_ahead(self) -> dict[str, Program]:
        raise UsageError(
            "A step with offload is no one program, so it cannot be compiled ahead. Remove one of the two."
        )

    def _accumulate(self, micro_batches: list[Inputs], unit_count: int) -> Accumulated:
        self._clear_gradients()
        accumulated = super()._accumulate(micro_batches, unit_count)
        jax.effects_barrier()
        return accumulated

    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        values = means(accumulated.sums)
        squares = sum(float(_square_sum(gradient)) for gradient in self._gradients(accumulated))
        values["grad_norm"] = jnp.float32(math.sqrt(squares)) * accumulated.factor
        is_finite = bool(jnp.isfinite(values["loss"]) & jnp.isfinite(values["grad_norm"]))
        if is_finite:
            factor = clip_factor(values["grad_norm"], self.clip_norm or math.inf) * accumulated.factor
            self._update_all(accumulated.gradients, factor, lr)
        if self.loss_scale is not None:
            self.state["loss_scale"] = self.loss_scale.adjust(is_finite)
        self._end_step()
        return values | {"skipped": not is_finite}

    def _clear_gradients(self) -> None:
        for offloaded in self._offloaded.values():
            offloaded.clear_gradient()

    def _gradients(self, accumulated: Accumulated) -> Iterator[Any]:
        yield from accumulated.gradients.values()
        for offloaded in self._offloaded.values():
            for layer in range(offloaded.shape[0]):
                yield offloaded.gradient_at(layer)
                release_pages()

    def _update_all(self, gradients: dict[str, Any], factor: Any, lr: float) -> None:
        """Those on the device come first. They are donated, which tells a snapshot that the state has moved on."""
        keyed_leaves, structure = jax.tree.flatten_with_path(self.state["optimizer"])
        state = dict(keyed_leaves)
        counters = {keys: leaf for keys, leaf in state.items() if not leaf.ndim}
        next_counters = counters

        def update(path: str, param: Any, gradient: Any, place: Any) -> Any:
            nonlocal next_counters
            slots = {keys: leaf for keys, leaf in state.items() if leaf.ndim and _last_key(keys) == path}
            own_keys = [keys for keys in state if keys in counters or keys in slots]
            leaves = [slots[keys][place] if keys in slots else counters[keys] for keys in own_keys]
            param, leaves = self._jitted_update_of(path, param, gradient, leaves, factor, lr)
            updated = dict(zip(own_keys, leaves, strict=True))
            for keys, leaf in slots.items():
                leaf[place] = updated[keys]
            next_counters = {keys: updated[keys] for keys in counters}
            return param

        for path in self.params:
            self.params[path] = update(path, self.params[path], gradients[path], ...)
            release_pages()
        for path, offloaded in self._offloaded.items():
            arrays: list[Any] = [
                offloaded.array,
                offloaded.gradient,
                *(x for keys, x in state.items() if _last_key(keys) == path),
            ]
            for layer in range(offloaded.shape[0]):
                prefetch(array[layer + 1 : layer + 2] for array in arrays)
                place = slice(layer, layer + 1)
                param = jnp.array(offloaded.array[place])
                offloaded.array[place] = update(path, param, offloaded.gradient_at(layer)[None], place)
                release_pages()
        self.state["optimizer"] = jax.tree.unflatten(structure, (state | next_counters).values())

    def _initial_state(self, params: dict[str, Any]) -> Any:
        return self._optimizer(params, self._options.lr).init(widened(params))

    def _optimizer(self, params: dict[str, Any], lr: Any) -> Any:
        return self._options.for_jax(lr, decays={path: path in self._decaying for path in params})

    def _update_of(self, path: str, param: Any, gradient: Any, leaves: list[Any], factor: Any, lr: Any) -> Any:
        """Under jit: a parameter, or one layer of it, and the leaves of its state, after the update."""
        params = {path: param}
        state = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(self._initial_state, params)), leaves)
        gradients = optax.tree.scale(factor, widened({path: gradient}))
        updates, state = self._optimizer(params, lr).update(gradients, state, widened(params))
        return optax.apply_updates(params, updates)[path], jax.tree.leaves(state)


def _last_key(keys: Any) -> str:
    return getattr(keys[-1], "key", "")


@jax.jit
def _square_sum(gradient: Any) -> Any:
    return jnp.sum(jnp.square(widened(gradient)))
