"""The engine for JAX. Every micro-batch has one shape, so each function is compiled once."""

import logging
import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright import Plan
from meshwright.arrays import widen
from meshwright.arrays.jax import compiler_options
from meshwright.interfaces import Policy
from meshwright.modules.jax import Observed
from meshwright_train.data.rows import Batch
from meshwright_train.engine import Engine
from meshwright_train.optimizers.layout import Layout

_log = logging.getLogger("meshwright.train")


class JaxEngine(Engine):
    def __init__(self, model: nnx.Module, plan: Plan, run: Any) -> None:
        super().__init__(model, plan, run)
        if isinstance(plan.train.compile, str):
            _log.warning("train.compile names a back end of PyTorch's, which has no effect: XLA compiles JAX's steps.")
        if not plan.train.cuda_graphs:
            _log.warning(
                "train.cuda_graphs is for PyTorch, and has no effect: XLA decides how JAX's steps are launched."
            )
        self.reload()
        self.gradients: Any = None
        self._define_programs()

    def _define_programs(self) -> None:
        model, run = self.model, self.run
        model.eval()
        evaluating = nnx.graphdef(model)
        model.train()
        training = nnx.graphdef(model)
        self._whole, summed = (
            {path: run.during_step(x.sharding, gradient=gradient) for path, x in self.params.items()}
            for gradient in (False, True)
        )
        jit = partial(jax.jit, compiler_options=compiler_options(run.device.platform))
        self._summed_loss = jit(lambda *state: self._loss(evaluating, *state)[0], out_shardings=run.replicated())
        self._accumulate = jit(
            partial(self._add_gradients, training), donate_argnums=0, out_shardings=(summed, *[run.replicated()] * 3)
        )
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=summed)
        self._norm = jax.jit(lambda gradients: optax.tree.norm(_widened(gradients)), out_shardings=run.replicated())

    def new_optimizer(self) -> Any:
        return self._optimizer_maker()(self.params)

    def compile_ahead(self) -> dict[str, tuple[Any, int]]:
        """The programs of a step, for a model without weights. With each, the bytes of state it is not given."""
        state, tokens = self._optimizer_maker().eval_shape(self.params), (self.rows_at_once, self.plan.data.seq_len)
        arrays = (self.run.place(jax.ShapeDtypeStruct(tokens, jnp.int32)),) * 3
        params = {path: x.update(sharding=self._whole[path]) for path, x in self.params.items()}
        gradients, rest = self._zeros.eval_shape(self.params), (self.observed, self.rngs, self.frozen)
        accumulate = self._accumulate.lower(gradients, 1.0, params, *rest, arrays)
        update = self._update.lower(self.params, state, gradients, 1.0, 1.0)
        return {
            "accumulate": (accumulate.compile(), _bytes((state, self.params if params != self.params else ()))),
            "update": (update.compile(), _bytes(rest)),
        }

    def _optimizer_maker(self) -> Any:
        """The optimizer's state that has a parameter's shape is split like it, and the rest is replicated."""
        options = self.plan.optimizer.for_model(self.model)
        decaying = Layout.of(self.model).decaying(options)
        self._at_rate = partial(options.for_jax, decays={path: path in decaying for path in self.params})
        optimizer = self._at_rate(options.lr)
        stored = {path: x.sharding for path, x in self.params.items()}

        def place(keys: Any, x: Any) -> Any:
            path = getattr(keys[-1], "key", "")
            return stored[path] if path in stored and self.params[path].shape == x.shape else self.run.replicated()

        def init(params: Any) -> Any:
            return optimizer.init(_widened(params))

        places = jax.tree.map_with_path(place, jax.eval_shape(init, self.params))
        self._update = jax.jit(self._apply, donate_argnums=(0, 1), out_shardings=(stored, places))
        return jax.jit(init, out_shardings=places)

    def reload(self) -> None:
        parts: Any = nnx.state(self.model, nnx.Param, Observed, nnx.RngState, ...)
        params, self.observed, self.rngs, self.frozen = parts
        values, self._structure = jax.tree.flatten(params)
        self._paths = [".".join(map(str, keys)) for keys, _ in nnx.to_flat_state(params)]
        # A plain dictionary of arrays, which any optax transformation and mask can take.
        self.params = dict(zip(self._paths, values, strict=True))

    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        params, gradients, losses = jax.device_put(self.params, self._whole), self._zeros(self.params), []
        observed, rngs, weight = self.observed, self.rngs, self._uploaded(weight)
        for batch in micro_batches:
            gradients, observed, rngs, loss = self._accumulate(
                gradients, weight, params, observed, rngs, self.frozen, self._arrays(batch)
            )
            losses.append(loss)
        losses, norm = jax.device_get((losses, self._norm(gradients)))
        # Only now is it known that no program ran out of memory.
        self.gradients, self.observed, self.rngs = gradients, observed, rngs
        return sum(map(float, losses)), float(norm)

    def step_down(self) -> bool:
        if has_changed := super().step_down():
            self._define_programs()
        return has_changed

    def update(self, lr: float, gradient_scale: float) -> None:
        state = self.state
        self.params, state["optimizer"] = self._update(
            self.params, state["optimizer"], self.gradients, self._uploaded(lr), self._uploaded(gradient_scale)
        )
        self.gradients = None
        nnx.update(self.model, self._as_state(self.params))

    def end_step(self) -> None:
        nnx.update(self.model, self.observed, self.rngs)
        super().end_step()
        if self.observed:
            self.reload()

    def summed_loss(self, batch: Batch) -> float:
        return float(self._summed_loss(self.params, self.observed, self.rngs, self.frozen, self._arrays(batch)))

    def _uploaded(self, number: float) -> Any:
        """So that a step passes `jax.transfer_guard`. Several processes would compare their numbers, and wait."""
        return number if self.run.size > 1 else jax.device_put(number, self.run.replicated())

    def _as_state(self, params: Any) -> Any:
        return jax.tree.unflatten(self._structure, [params[path] for path in self._paths])

    def _arrays(self, batch: Batch) -> Any:
        batch = self.filled(batch, self.rows_at_once)
        return self.run.shard_batch((batch.input_ids, batch.segment_ids, batch.targets))

    def _loss(
        self, graph: Any, params: Any, observed: Any, rngs: Any, frozen: Any, arrays: Any
    ) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, self._as_state(params), observed, rngs, frozen, copy=True)
        input_ids, segment_ids, targets = arrays
        return jnp.sum(model(input_ids, segment_ids=segment_ids, targets=targets)), nnx.state(model, nnx.RngState)

    def _add_gradients(self, graph: Any, gradients: Any, weight: Any, params: Any, observed: Any, *rest: Any) -> Any:
        loss, pull_back, rngs = jax.vjp(lambda *both: self._loss(graph, *both, *rest), params, observed, has_aux=True)
        added, seen = pull_back(jnp.asarray(weight, loss.dtype))
        return optax.tree.add(gradients, added), jax.tree.map(jnp.maximum, observed, seen), rngs, loss * weight

    def _apply(self, params: Any, state: Any, gradients: Any, lr: Any, scale: Any) -> Any:
        updates, state = self._at_rate(lr).update(optax.tree.scale(scale, _widened(gradients)), state, _widened(params))
        return optax.apply_updates(params, updates), state


def _widened(tree: Any) -> Any:
    return jax.tree.map(widen, tree)


def _bytes(tree: Any) -> int:
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def global_settings(policy: Policy | None) -> Any:
    """What only a command may switch, for as long as it runs."""
    return jax.enable_x64() if policy and "float64" in (policy.params, policy.output) else nullcontext()


ENGINE = JaxEngine
