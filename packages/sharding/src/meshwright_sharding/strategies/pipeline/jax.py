"""Pipelines in JAX: a scan over ticks, in each of which every stage runs once and permutes its result to the next.

The backward pass is that scan's transpose. Outside it, pp splits the batch and stores the weights, as fsdp does.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshwright.modules.jax import is_key
from meshwright_sharding.specs import shard_count
from meshwright_sharding.stages import micro_batches_in_jax

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun


def pipeline(
    run: "JaxMeshRun", stage: Callable[..., Any], x: Array, by_row: Any, weights: Any, state: Any
) -> tuple[Array, Any]:
    """As `JaxRun.pipeline`."""
    stages = run.stages
    rows = len(x)
    replicas = shard_count(set(run.spec_for((rows,), "batch")[0]) - {"pp"}, run.mesh.sizes)
    count = micro_batches_in_jax(rows // replicas, stages)

    def micro_batch(array: Array, number: Array) -> Any:
        """Every `count`-th row, so that each replica keeps its own."""
        if array.shape[:1] != (rows,):
            return array
        return lax.dynamic_index_in_dim(array.reshape(-1, count, *array.shape[1:]), number, 1, keepdims=False)

    def on_stage(positions: Array, copies: Array, by_row: Any, weights: Any, state: Any) -> Any:
        (position,) = positions
        (x,) = copies

        def tick(carry: Any, time: Array) -> Any:
            received, state = carry
            # While it is idle, a stage computes on a neighbouring micro-batch, and nothing reads the result.
            number = jnp.clip(time - position, 0, count - 1)
            hidden = jnp.where(position == 0, micro_batch(x, number), received)
            own_rows = jax.tree.map(lambda array: micro_batch(array, number), by_row)
            hidden, state = stage(run.constrain(hidden, "batch", "length", None), own_rows, weights, state)
            return (lax.ppermute(hidden, "pp", [(i, i + 1) for i in range(stages - 1)]), state), hidden

        start = jnp.zeros((rows // count, *x.shape[1:]), x.dtype)
        (_, state), outputs = lax.scan(tick, (start, state), jnp.arange(count + stages - 1))
        return jnp.moveaxis(outputs[stages - 1 :], 0, 1).reshape(x.shape)[None], state

    whole = jax.P()
    by_stage = jax.P("pp")
    mapped = jax.shard_map(
        on_stage,
        mesh=run.jax_mesh,
        in_specs=(by_stage, by_stage, whole, by_stage, by_stage),
        out_specs=by_stage,
        axis_names={"pp"},
        check_vma=False,
    )
    # Passed whole, its gradient would be summed inside, where XLA's CPU backend aborts on bf16.
    copies = jnp.broadcast_to(x, (stages, *x.shape))
    outputs, state = jax.jit(mapped)(jnp.arange(stages), copies, by_row, weights, state)
    return run.constrain(outputs[-1], "batch", "length", None), state


def layer_of(stages: int, stack: Array, index: Array) -> Array:
    """As `JaxRun.layer_of`. It is a masked sum over the stages, since XLA would gather the whole stack to index it."""
    if is_key(stack):
        return stack[index]
    layers = len(stack) // stages
    of_each_stage = stack.reshape(stages, layers, *stack.shape[1:])[:, index % layers]
    is_holder = jnp.arange(stages) == index // layers
    return jnp.where(is_holder.reshape(-1, *[1] * (stack.ndim - 1)), of_each_stage, 0).sum(0, dtype=stack.dtype)
