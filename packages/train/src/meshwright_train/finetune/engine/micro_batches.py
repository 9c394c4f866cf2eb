"""What the model is given of a micro-batch, and its loss."""

import math
from typing import Any

import numpy as np

from meshwright import Plan
from meshwright.arrays import Array
from meshwright_train.finetune.data.rows import Batch, padded_length


def rows_at_once(plan: Plan, run: Any, width: int = 0) -> int:
    """The rows of a micro-batch, over all devices. Where they are wider than `data.seq_len`, they are fewer."""
    each = plan.data.micro_batch_size or -(-plan.data.batch_size // run.batch_shards)
    if width > (plan.data.seq_len or width):
        each = max(1, each * plan.data.seq_len // width)
    return int(each * run.batch_shards)


def micro_batches_of(batch: Batch, plan: Plan, run: Any) -> list[Batch]:
    """Long rows go with others of their like, so that they widen no micro-batch of ordinary ones."""
    data = plan.data
    if data.longest is None or batch.input_ids.shape[1] <= data.seq_len:
        return batch.split(rows_at_once(plan, run))
    lengths = (batch.segment_ids != 0).sum(axis=1).tolist()
    widths = np.array([padded_length(length, data.seq_len, data.longest) for length in lengths])
    return [
        micro_batch
        for width in np.unique(widths).tolist()
        for micro_batch in batch.cut(widths == width, width).split(rows_at_once(plan, run, width))
    ]


def inputs_of(batch: Batch, plan: Plan, run: Any) -> dict[str, Array]:
    """The model's arguments, on the host.

    JAX gets one shape for each width, and compiles each once. PyTorch gets no columns that are padding in every row,
    in steps that keep the shapes few.
    """
    is_jax = run.framework == "jax"
    rows, width = batch.labels.shape
    rows = rows_at_once(plan, run, width) if is_jax else rows + -rows % run.batch_shards
    # The experts' balance loss would count copies, and an FP8 amax would see the activations of padding.
    batch = batch.padded(rows, copies=not plan.model.balance_loss)
    if not is_jax:
        used = int((batch.segment_ids != 0).sum(axis=1).max())
        used += -used % math.lcm(64, 2 * run.length_shards)
        batch = batch.cut(slice(None), used)
    dtype = "int32" if is_jax else "int64"
    return {name: getattr(batch, name).astype(dtype) for name in ("input_ids", "segment_ids", "targets")}


def token_losses(model: Any, inputs: dict[str, Array]) -> tuple[Array, Array]:
    """Each position's loss, and whether it has a target."""
    return model(**inputs), inputs["targets"] >= 0
