"""The engine for JAX. Every micro-batch has one shape, so each function is compiled once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright import Plan
from meshwright.modules import matrix_paths
from meshwright_train.data.rows import Batch
from meshwright_train.engine import Engine

# On a CPU, XLA reads a slice of a bf16 array by way of f32, and this pass then moves the conversion
# out of the scan over layers: every stack of weights and activations would get an f32 copy.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}


class JaxEngine(Engine):
    def __init__(self, model: nnx.Module, plan: Plan, run: Any) -> None:
        super().__init__(model, plan, run)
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
        stored = [x.sharding for x in self.params]
        whole, summed = ([run.during_step(x, gradient=gradient) for x in stored] for gradient in (False, True))
        jit = partial(jax.jit, compiler_options=_CPU_OPTIONS if run.device.platform == "cpu" else None)
        self._summed_loss = jit(lambda *state: self._loss(evaluating, *state)[0], out_shardings=run.replicated())
        self._accumulate = jit(
            partial(self._add_gradients, training), donate_argnums=0, out_shardings=(summed, *[run.replicated()] * 2)
        )
        self._gather = partial(jax.device_put, device=whole)
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=summed)
        self._norm = jax.jit(optax.tree.norm, out_shardings=run.replicated())

    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        params, gradients, losses = self._gather(self.params), self._zeros(self.params), []
        for batch in micro_batches:
            gradients, self.rngs, loss = self._accumulate(
                gradients, weight, params, self.rngs, self.frozen, self._arrays(batch)
            )
            losses.append(loss)
        self.gradients = gradients
        return sum(map(float, losses)), float(self._norm(gradients))

    def update(self, lr: float, gradient_scale: float) -> None:
        if self.optimizer_state is None:
            self._start_optimizer(self.plan.optimizer.for_jax(lr, self.decays))
        self.params, self.optimizer_state = self._update(
            self.params, self.optimizer_state, self.gradients, lr, gradient_scale
        )
        self.gradients = None
        nnx.update(self.model, jax.tree.unflatten(self.structure, self.params), self.rngs)

    def summed_loss(self, batch: Batch) -> float:
        return float(self._summed_loss(self.params, self.rngs, self.frozen, self._arrays(batch)))

    def _start_optimizer(self, optimizer: Any) -> None:
        """State that has a parameter's shape is split like it, and the rest is replicated."""
        stored, replicated = [x.sharding for x in self.params], self.run.replicated()

        def place(path: Any, x: Any) -> Any:
            i = getattr(path[-1], "idx", len(stored))
            return stored[i] if i < len(stored) and self.params[i].shape == x.shape else replicated

        places = jax.tree.map_with_path(place, jax.eval_shape(optimizer.init, self.params))
        self.optimizer_state = jax.jit(optimizer.init, out_shardings=places)(self.params)
        self._update = jax.jit(self._apply, donate_argnums=(0, 1), out_shardings=(stored, places))

    def _arrays(self, batch: Batch) -> Any:
        batch = batch.padded(self.rows_at_once)
        return self.run.shard_batch((batch.input_ids, batch.segment_ids, batch.targets))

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
