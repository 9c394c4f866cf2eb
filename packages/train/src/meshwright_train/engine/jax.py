"""The engine for JAX. Every micro-batch has one shape, so each function is compiled once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from meshwright import Plan
from meshwright.modules import matrix_paths
from meshwright_train.data.rows import IGNORE, Batch
from meshwright_train.engine import Engine

# On a CPU, XLA reads a slice of a bf16 array by way of f32, and this pass then moves the conversion
# out of the scan over layers: every stack of weights and activations would get an f32 copy.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}


class JaxEngine(Engine):
    def __init__(self, model: nnx.Module, plan: Plan, device: Any) -> None:
        super().__init__(model, plan, device)
        model.eval()
        evaluating = nnx.graphdef(model)
        model.train()
        parts: Any = nnx.split(model, nnx.Param, nnx.RngState, ...)
        training, params, self.rngs, self.frozen = parts
        # Plain lists of arrays, which any optax transformation and mask can take.
        self.params, self.structure = jax.tree.flatten(params)
        matrices = matrix_paths(model)
        self.decays = [".".join(map(str, path)) in matrices for path, _ in nnx.to_flat_state(params)]
        self.gradients: Any = None
        self.optimizer_state: Any = None
        jit = partial(jax.jit, compiler_options=_CPU_OPTIONS if device.platform == "cpu" else None)
        self._summed_loss = jit(lambda *state: self._loss(evaluating, *state)[0])
        self._accumulate = jit(partial(self._add_gradients, training), donate_argnums=0)
        self._update = jax.jit(self._apply, donate_argnums=(0, 1))
        self._zeros = jax.jit(optax.tree.zeros_like)
        self._norm = jax.jit(optax.tree.norm)

    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        gradients, losses = jax.device_put(self._zeros(self.params), self.device), []
        for batch in micro_batches:
            gradients, self.rngs, loss = self._accumulate(
                gradients, weight, self.params, self.rngs, self.frozen, self._arrays(batch)
            )
            losses.append(loss)
        self.gradients = gradients
        return sum(map(float, losses)), float(self._norm(gradients))

    def update(self, lr: float, gradient_scale: float) -> None:
        if self.optimizer_state is None:
            state = jax.jit(self.plan.optimizer.for_jax(lr, self.decays).init)(self.params)
            self.optimizer_state = jax.device_put(state, self.device)
        self.params, self.optimizer_state = self._update(
            self.params, self.optimizer_state, self.gradients, lr, gradient_scale
        )
        self.gradients = None
        nnx.update(self.model, jax.tree.unflatten(self.structure, self.params), self.rngs)

    def summed_loss(self, batch: Batch) -> float:
        return float(self._summed_loss(self.params, self.rngs, self.frozen, self._arrays(batch)))

    def _arrays(self, batch: Batch) -> Any:
        rows = ((0, self.micro_batch_size - len(batch.labels)), (0, 0))
        arrays = (
            np.pad(batch.input_ids, rows),
            np.pad(batch.segment_ids, rows),
            np.pad(batch.targets, rows, constant_values=IGNORE),
        )
        return jax.device_put(arrays, self.device)

    def _loss(self, graph: Any, params: Any, rngs: Any, frozen: Any, arrays: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, jax.tree.unflatten(self.structure, params), rngs, frozen, copy=True)
        input_ids, segment_ids, targets = arrays
        return jnp.sum(model(input_ids, segment_ids=segment_ids, targets=targets)), nnx.state(model, nnx.RngState)

    def _add_gradients(self, graph: Any, gradients: Any, weight: Any, params: Any, *rest: Any) -> Any:
        loss, pull_back, rngs = jax.vjp(lambda params: self._loss(graph, params, *rest), params, has_aux=True)
        (added,) = pull_back(jnp.asarray(weight, loss.dtype))
        return optax.tree.add(gradients, added), rngs, loss * weight

    def _apply(self, params: Any, state: Any, gradients: Any, lr: Any, scale: Any) -> Any:
        updates, state = self.plan.optimizer.for_jax(lr, self.decays).update(
            optax.tree.scale(scale, gradients), state, params
        )
        return optax.apply_updates(params, updates), state


ENGINE = JaxEngine
