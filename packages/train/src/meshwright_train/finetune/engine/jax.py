"""The engine for JAX: a loop on the host over one program for a micro-batch, and then one for the update.

A `Step`'s single program would be compiled again for a short last batch, and could not be measured in parts.
"""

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
from meshwright.arrays.jax import compiler_options
from meshwright.interfaces import Policy
from meshwright.modules.jax import Observed
from meshwright_train.finetune.data.rows import Batch
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.micro_batches import inputs_of
from meshwright_train.optimizers.layout import Layout
from meshwright_train.step.batches import Accumulated, Part, Sums, weigh
from meshwright_train.step.jax.passes import accumulate, apply, widened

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
        self.optimizers.clear()  # The first state is donated, and `state` has the current one.
        self._define_programs()

    @property
    def runs_ahead(self) -> bool:
        return self.run.device.platform != "cpu" and self.loss_scale is None

    def new_optimizer(self) -> Any:
        """Its state that has a parameter's shape is split like it, and the rest is replicated."""
        self.reload()
        options = self.plan.optimizer.for_model(self.model)
        decaying = Layout.of(self.model).decaying(options)
        self._at_rate = partial(options.for_jax, decays={path: path in decaying for path in self.params})
        optimizer = self._at_rate(options.lr)
        stored = {path: x.sharding for path, x in self.params.items()}

        def place(keys: Any, x: Any) -> Any:
            path = getattr(keys[-1], "key", "")
            return stored[path] if path in stored and self.params[path].shape == x.shape else self.run.replicated()

        def init(params: Any) -> Any:
            return optimizer.init(widened(params))

        places = jax.tree.map_with_path(place, jax.eval_shape(init, self.params))
        results = (stored, places), self.run.replicated()
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=results)
        make = jax.jit(init, out_shardings=places)
        has_weights = all(isinstance(x, jax.Array) for x in self.params.values())
        return make(self.params) if has_weights else make.eval_shape(self.params)

    def reload(self) -> None:
        parts: Any = nnx.state(self.model, nnx.Param, Observed, nnx.RngState, ...)
        params, self.observed, self.rngs, self.frozen = parts
        values, self._structure = jax.tree.flatten(params)
        self._paths = [".".join(map(str, keys)) for keys, _ in nnx.to_flat_state(params)]
        # A plain dictionary of arrays, which any optax transformation and mask can take.
        self.params = dict(zip(self._paths, values, strict=True))

    def step_down(self) -> bool:
        if has_changed := super().step_down():
            self._define_programs()
        return has_changed

    def compile_ahead(self) -> dict[str, tuple[Any, int]]:
        """The programs of a step. With each, the bytes of state that it is not given."""
        state = self.state["optimizer"]
        tokens = (self.rows_at_once, self.plan.data.seq_len)
        array = jax.ShapeDtypeStruct(tokens, jnp.int32)
        array = array if self.run.mesh is None else self.run.place(array)
        inputs = dict.fromkeys(("input_ids", "segment_ids", "targets"), array)
        params = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._whole[path]) for path, x in self.params.items()
        }
        totals = self._zeros.eval_shape(self.params)
        rest = (self.observed, self.rngs, self.frozen)
        add = self._add.lower(totals, 1.0, params, *rest, inputs)
        update = self._update.lower((self.params, state), Accumulated(totals[0], 1.0, totals[1]), 1.0)
        is_gathered = any(x.sharding != self._whole[path] for path, x in self.params.items())
        return {
            "accumulate": (add.compile(), _bytes((state, self.params if is_gathered else ()))),
            "update": (update.compile(), _bytes(rest)),
        }

    def _adopt(self, model: Any, optimizer: Any) -> Any:
        return optimizer

    def _define_programs(self) -> None:
        run = self.run
        self.model.train()
        self._whole, summed = (
            {path: run.during_step(x.sharding, gradient=gradient) for path, x in self.params.items()}
            for gradient in (False, True)
        )
        totals = run.replicated(), summed
        self._zeros = jax.jit(
            lambda params: ({"loss": jnp.zeros(2)}, optax.tree.zeros_like(params)), out_shardings=totals
        )
        self._add = jax.jit(
            partial(self._added, nnx.graphdef(self.model)),
            donate_argnums=0,
            out_shardings=(totals, run.replicated(), run.replicated()),
            compiler_options=compiler_options(run.device.platform),
        )
        self._has_fitted = False

    def _accumulate(self, micro_batches: list[Batch], count: int) -> Accumulated:
        scale = 1.0 if self.loss_scale is None else float(self.loss_scale.value)
        weight, factor = self._uploaded((scale / count, 1 / scale))
        params = self.params if self.run.mesh is None else jax.device_put(self.params, self._whole)
        totals = self._zeros(self.params)
        observed = self.observed
        rngs = self.rngs
        for batch in micro_batches:
            inputs = self.run.shard_batch(inputs_of(batch, self.plan, self.run))
            totals, observed, rngs = self._add(totals, weight, params, observed, rngs, self.frozen, inputs)
        if not (self._has_fitted and self.runs_ahead):
            jax.block_until_ready(totals)  # A lack of memory must be known before the update is given the weights.
        self.observed = observed
        self.rngs = rngs
        self._has_fitted = True
        return Accumulated(totals[0], factor, totals[1])

    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        former = self.params, self.state["optimizer"]
        values: dict[str, Any]
        (self.params, self.state["optimizer"]), values = self._update(former, accumulated, self._uploaded(lr))
        if self.loss_scale is not None:
            self.state["loss_scale"] = self.loss_scale.adjust(not jax.device_get(values["skipped"]))
        nnx.update(self.model, self._as_state(self.params), self.observed, self.rngs)
        self.models.end_step(self.models.by_name)
        if self.observed:
            self.reload()
        return values

    def _uploaded(self, numbers: Any) -> Any:
        """So that a step passes `jax.transfer_guard`. Several processes would compare their numbers, and wait."""
        return numbers if self.run.size > 1 else jax.device_put(numbers, self.run.replicated())

    def _as_state(self, params: Any) -> Any:
        return jax.tree.unflatten(self._structure, [params[path] for path in self._paths])

    def _added(
        self, graph: Any, totals: Any, weight: Any, params: Any, observed: Any, rngs: Any, frozen: Any, inputs: Any
    ) -> Any:
        def measure(params: Any, observed: Any) -> tuple[Sums, Any]:
            model = nnx.merge(graph, self._as_state(params), observed, rngs, frozen, copy=True)
            return weigh(self.run, self.phases[0].loss(model, inputs), Part(inputs)), nnx.state(model, nnx.RngState)

        gradients, observed, sums, rngs = accumulate(measure, params, observed, totals[1], lambda _: weight)
        return (optax.tree.add(totals[0], sums), gradients), observed, rngs

    def _updated(self, former: Any, accumulated: Accumulated, lr: Any) -> Any:
        params, state = former

        def update(gradients: Any, loss: Any) -> Any:
            updates, new_state = self._at_rate(lr).update(gradients, state, widened(params))
            return optax.apply_updates(params, updates), new_state

        return apply(self.run, accumulated, update, former, clip_norm=self.clip_norm, may_skip=True)


def _bytes(tree: Any) -> int:
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def global_settings(policy: Policy | None) -> Any:
    """What only a command may switch, for as long as it runs."""
    return jax.enable_x64() if policy and "float64" in (policy.params, policy.output) else nullcontext()


ENGINE = JaxEngine
