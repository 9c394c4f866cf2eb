"""The engine for JAX: a loop on the host over one program for a micro-batch, and then one for the update.

A `Step`'s single program would be compiled again for a short last batch, and could not be measured in parts.
"""

import logging
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from meshwright import Plan
from meshwright.arrays.jax import compiler_options
from meshwright.modules.jax import Observed
from meshwright.modules.jax.offloaded import is_offloaded
from meshwright.runtime.jax import JaxRun
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.micro_batches import INPUT_NAMES
from meshwright_train.finetune.engine.tasks import Inputs, Task
from meshwright_train.optimizers.layout import Layout
from meshwright_train.step.batches import Accumulated, MicroBatch, Sums, sums_and_counts
from meshwright_train.step.jax.passes import accumulate, apply, widened

_log = logging.getLogger("meshwright.train")


class Program(NamedTuple):
    """One of a step's programs, compiled ahead of time.

    Attributes:
        compiled: JAX's executable.
        other_state_bytes: The training state that a device holds meanwhile, beside the program's arguments.
    """

    compiled: Any
    other_state_bytes: int


class JaxEngine(Engine):
    """The `Engine` for an NNX model. It keeps the model's state apart, and writes it back after each step.

    Attributes:
        params: The trainable parameters, as a plain dictionary of arrays, which any optax transformation can take.
        observed: The variables that the backward pass measures, such as FP8's amaxes.
        rngs: The random streams.
        frozen: All other state.
    """

    run: JaxRun

    def __init__(self, model: nnx.Module, plan: Plan, run: JaxRun, task: Task) -> None:
        super().__init__(model, plan, run, task)
        if isinstance(plan.train.compile, str):
            _log.warning("train.compile names a back end of PyTorch's, which has no effect: XLA compiles JAX's steps.")
        if not plan.train.cuda_graphs:
            _log.warning(
                "train.cuda_graphs is for PyTorch, and has no effect: XLA decides how JAX's steps are launched."
            )
        self.optimizers.clear()  # The first state is donated, and `state` has the current one.
        is_text = plan.objective.example == "text"
        self._has_one_micro_batch = is_text and plan.data.batch_size <= self.global_micro_batch_size
        self._jit_accumulation()

    @property
    def runs_ahead(self) -> bool:
        return self.run.device.platform != "cpu" and self.loss_scale is None

    @property
    def _keeps_gradients(self) -> bool:
        """Whether a step's gradients lie in the memory of the last one's. A CPU is slow to touch new memory."""
        return self.run.device.platform == "cpu" and self.run.mesh is None

    @property
    def _overwrites_gradients(self) -> bool:
        """With one micro-batch in a step, the backward pass writes there itself, and needs no second copy."""
        return self._keeps_gradients and self._has_one_micro_batch

    def new_optimizer(self) -> Any:
        """The optimizer's state. What has a parameter's shape is sharded like it, and the rest is replicated."""
        self.reload()
        options = self.plan.optimizer.for_model(self.model)
        decaying = Layout.of(self.model).decaying(options)
        self._optimizer_at_lr = partial(options.for_jax, decays={path: path in decaying for path in self.params})
        optimizer = self._optimizer_at_lr(options.lr)
        param_shardings = {path: param.sharding for path, param in self.params.items()}

        def sharding_of(keys: Any, leaf: Any) -> Any:
            path = getattr(keys[-1], "key", "")
            is_like_param = path in param_shardings and self.params[path].shape == leaf.shape
            return param_shardings[path] if is_like_param else self.run.replicated()

        def init(params: Any) -> Any:
            return optimizer.init(widened(params))

        state_shardings = jax.tree.map_with_path(sharding_of, jax.eval_shape(init, self.params))
        out_shardings = ((param_shardings, state_shardings), self.run.replicated())
        self._jitted_update = jax.jit(self._update, donate_argnums=0, out_shardings=out_shardings)
        jitted_init = jax.jit(init, out_shardings=state_shardings)
        has_weights = all(isinstance(param, jax.Array) for param in self.params.values())
        return jitted_init(self.params) if has_weights else jitted_init.eval_shape(self.params)

    def reload(self) -> None:
        states: Any = nnx.state(self.model, _trains_on_device, Observed, nnx.RngState, ...)
        params, self.observed, self.rngs, self.frozen = states
        arrays, self._params_treedef = jax.tree.flatten(params)
        self._param_paths = [".".join(map(str, keys)) for keys, _ in nnx.to_flat_state(params)]
        self.params = dict(zip(self._param_paths, arrays, strict=True))

    def reduce_memory(self) -> bool:
        if has_changed := super().reduce_memory():
            self._jit_accumulation()
        return has_changed

    def compile_ahead(self) -> dict[str, Program]:
        """Compile the step's programs, "accumulate" and "update", without running them. It needs no weights."""
        token_array: Any = jax.ShapeDtypeStruct((self.global_micro_batch_size, self.plan.data.seq_len), jnp.int32)
        if self.run.mesh is not None:
            token_array = self.run.place(token_array)
        inputs = dict.fromkeys(INPUT_NAMES, token_array)
        step_params = {
            path: jax.ShapeDtypeStruct(param.shape, param.dtype, sharding=self._step_shardings[path])
            for path, param in self.params.items()
        }
        totals = self._zeros.eval_shape(self.params)
        sums, gradients = totals
        other_variables = (self.observed, self.rngs, self.frozen)
        optimizer_state = self.state["optimizer"]
        add = self._jitted_add.lower(totals, 1.0, step_params, *other_variables, inputs)
        update = self._jitted_update.lower((self.params, optimizer_state), Accumulated(sums, 1.0, gradients), 1.0)
        # Under ZeRO, the shards stay while the gathered parameters are in use.
        is_gathered = any(param.sharding != self._step_shardings[path] for path, param in self.params.items())
        param_shards = self.params if is_gathered else ()
        return {
            "accumulate": Program(add.compile(), _bytes_per_device((optimizer_state, param_shards))),
            "update": Program(update.compile(), _bytes_per_device(other_variables)),
        }

    def _adopt(self, model: Any, optimizer: Any) -> Any:
        return optimizer

    def _jit_accumulation(self) -> None:
        """Define the programs that depend on the model's graph, which gradient checkpointing changes."""
        run = self.run
        self.model.train()
        self._step_shardings = {path: run.during_step(param.sharding) for path, param in self.params.items()}
        grad_shardings = {path: run.during_step(param.sharding, gradient=True) for path, param in self.params.items()}
        totals_shardings = (run.replicated(), grad_shardings)
        self._zeros = jax.jit(_zero_totals, out_shardings=totals_shardings)
        self._zeros_in_place = jax.jit(_zero_totals, out_shardings=totals_shardings, donate_argnums=0, keep_unused=True)
        self._spent_gradients: Any = None
        self._jitted_add = jax.jit(
            partial(self._add_micro_batch, nnx.graphdef(self.model)),
            donate_argnums=0,
            keep_unused=self._overwrites_gradients,
            out_shardings=(totals_shardings, run.replicated(), run.replicated(), run.replicated()),
            compiler_options=compiler_options(run.device.platform),
        )
        self._is_known_to_fit = False

    def _accumulate(self, micro_batches: list[Inputs], unit_count: int) -> Accumulated:
        scale = 1.0 if self.loss_scale is None else float(self.loss_scale.value)
        loss_weight, inverse_scale = self._put_scalars((scale / unit_count, 1 / scale))
        params = self.params if self.run.mesh is None else jax.device_put(self.params, self._step_shardings)
        if len(micro_batches) > 1 and self._overwrites_gradients:
            self._has_one_micro_batch = False
            self._jit_accumulation()
        totals = self._first_totals(is_overwritten=bool(micro_batches) and self._overwrites_gradients)
        observed = self.observed
        rngs = self.rngs
        metrics: Sums = {}
        for inputs in micro_batches:
            inputs = self.task.with_teacher(self.task.place(inputs, self.run))
            totals, new_metrics, observed, rngs = self._jitted_add(
                totals, loss_weight, params, observed, rngs, self.frozen, inputs
            )
            metrics = optax.tree.add(metrics, new_metrics) if metrics else new_metrics
        if not (self._is_known_to_fit and self.runs_ahead):
            jax.block_until_ready(totals)  # A lack of memory must be known before the update is given the weights.
        self.observed = observed
        self.rngs = rngs
        self._is_known_to_fit = True
        sums, gradients = totals
        return Accumulated(sums | metrics, inverse_scale, gradients)

    def _first_totals(self, *, is_overwritten: bool) -> Any:
        spent = self._spent_gradients
        self._spent_gradients = None
        if spent is None:
            return self._zeros(self.params)
        if is_overwritten:
            return self._put_scalars({"loss": np.zeros(2)}), spent
        return self._zeros_in_place(spent)

    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        old_state = (self.params, self.state["optimizer"])
        values: dict[str, Any]
        new_state, values = self._jitted_update(old_state, accumulated, self._put_scalars(lr))
        self.params, self.state["optimizer"] = new_state
        if self._keeps_gradients:
            self._spent_gradients = accumulated.gradients
        if self.loss_scale is not None:
            is_finite = not jax.device_get(values["skipped"])
            self.state["loss_scale"] = self.loss_scale.adjust(is_finite)
        self._end_step()
        return values

    def _end_step(self) -> None:
        nnx.update(self.model, self._as_nnx_state(self.params), self.observed, self.rngs)
        self.models.end_step(self.models.by_name)
        if self.observed:
            self.reload()

    def _put_scalars(self, scalars: Any) -> Any:
        """An explicit transfer, so that a step passes `jax.transfer_guard`.

        Several processes would compare their scalars, and wait, so they pass them as they are.
        """
        return scalars if self.run.size > 1 else jax.device_put(scalars, self.run.replicated())

    def _as_nnx_state(self, params: Any) -> Any:
        return jax.tree.unflatten(self._params_treedef, [params[path] for path in self._param_paths])

    def _add_micro_batch(
        self, graph: Any, totals: Any, loss_weight: Any, params: Any, observed: Any, rngs: Any, frozen: Any, inputs: Any
    ) -> Any:
        """Under jit: add a micro-batch's summed loss and gradients to `totals`, which is a pair of those.

        Returns:
            The totals, this micro-batch's sums of the other metrics, and the model's changed state.
        """

        def forward(params: Any, observed: Any) -> tuple[Sums, Any]:
            model = nnx.merge(graph, self._as_nnx_state(params), observed, rngs, frozen, copy=True)
            losses = self.phases[0].loss(model, inputs)
            return sums_and_counts(self.run, losses, MicroBatch(inputs)), nnx.state(model, nnx.RngState)

        earlier_sums, gradients = totals
        if self._overwrites_gradients:
            gradients = None
        gradients, observed, sums, rngs = accumulate(forward, params, observed, gradients, lambda _: loss_weight)
        loss_sums = {"loss": earlier_sums["loss"] + sums.pop("loss")}
        return (loss_sums, gradients), sums, observed, rngs

    def _update(self, old_state: Any, accumulated: Accumulated, lr: Any) -> Any:
        """Under jit: the new pair of parameters and optimizer state, and the values to report."""
        params, optimizer_state = old_state

        def update(gradients: Any, loss: Any) -> Any:
            optimizer = self._optimizer_at_lr(lr)
            updates, new_optimizer_state = optimizer.update(gradients, optimizer_state, widened(params))
            return optax.apply_updates(params, updates), new_optimizer_state

        is_cpu = self.run.device.platform == "cpu"
        return apply(
            self.run, accumulated, update, old_state, clip_norm=self.clip_norm, may_skip=True, skips_by_branch=is_cpu
        )


def _trains_on_device(path: Any, variable: Any) -> bool:
    return isinstance(variable, nnx.Param) and not is_offloaded(variable.get_value())


def _zero_totals(like: Any) -> Any:
    return {"loss": jnp.zeros(2)}, optax.tree.zeros_like(like)


def _bytes_per_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
