"""What the model is given of a micro-batch, and its loss."""

import math
from typing import Any

from meshwright import Plan
from meshwright.arrays import Array
from meshwright_train.data.rows import Batch


def rows_at_once(plan: Plan, run: Any) -> int:
    """The rows of a micro-batch, over all devices."""
    each = plan.data.micro_batch_size or -(-plan.data.batch_size // run.batch_shards)
    return int(each * run.batch_shards)


def inputs_of(batch: Batch, plan: Plan, run: Any) -> dict[str, Array]:
    """The model's arguments, on the host.

    JAX gets one shape, so that it compiles once. PyTorch gets no columns that are padding in every row, in steps that
    keep the shapes few.
    """
    is_jax = run.framework == "jax"
    rows = rows_at_once(plan, run) if is_jax else len(batch.labels) + -len(batch.labels) % run.batch_shards
    # The experts' balance loss would count copies, and an FP8 amax would see the activations of padding.
    batch = batch.padded(rows, copies=not plan.model.balance_loss)
    if not is_jax:
        used = int((batch.segment_ids != 0).sum(axis=1).max())
        used += -used % math.lcm(64, 2 * run.length_shards)
        batch = Batch(batch.input_ids[:, :used], batch.labels[:, :used], batch.segment_ids[:, :used])
    dtype = "int32" if is_jax else "int64"
    return {name: getattr(batch, name).astype(dtype) for name in ("input_ids", "segment_ids", "targets")}


def token_losses(model: Any, inputs: dict[str, Array]) -> tuple[Array, Array]:
    """Each position's loss, and whether it has a target."""
    return model(**inputs), inputs["targets"] >= 0
