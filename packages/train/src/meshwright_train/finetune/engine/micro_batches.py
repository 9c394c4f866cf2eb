"""Splits a global batch into micro-batches for gradient accumulation, and turns each into the model's inputs."""

import math

import numpy as np

from meshwright import Plan, Run
from meshwright.arrays import Array
from meshwright_train.finetune.data.batches import Batch, padded_length

#: The model's arguments, which are also attributes of a `Batch`.
INPUT_NAMES = ("input_ids", "segment_ids", "targets")
#: The key under which a micro-batch's inputs have its `Batch.images`, if it has any.
IMAGES = "images"
#: In PyTorch, padding is trimmed to a multiple of this, which keeps the shapes few.
LENGTH_MULTIPLE = 64


def global_micro_batch_size(plan: Plan, run: Run, length: int = 0) -> int:
    """The sequences in a micro-batch, over all devices.

    Args:
        plan: Without `data.micro_batch_size`, the global batch is one micro-batch.
        run: It says over how many devices a micro-batch is split.
        length: The sequences' padded length. Beyond `data.seq_len`, they are fewer in proportion.
    """
    per_device = plan.data.micro_batch_size or -(-plan.data.batch_size // run.batch_shards)
    seq_len = plan.data.seq_len
    if seq_len is not None and length > seq_len:
        per_device = max(1, per_device * seq_len // length)
    return int(per_device * run.batch_shards)


def split_batch(batch: Batch, plan: Plan, run: Run) -> list[Batch]:
    """A global batch's micro-batches. Long sequences are bucketed by length, so that they pad no ordinary ones."""
    data = plan.data
    if data.longest is None or batch.input_ids.shape[1] <= data.seq_len:
        return batch.split(global_micro_batch_size(plan, run))
    lengths = _unpadded_lengths(batch).tolist()
    padded_lengths = np.array([padded_length(length, data.seq_len, data.longest) for length in lengths])
    micro_batches = []
    for length in np.unique(padded_lengths).tolist():
        bucket = batch.cut(padded_lengths == length, length)
        micro_batches += bucket.split(global_micro_batch_size(plan, run, length))
    return micro_batches


def inputs_of(batch: Batch, plan: Plan, run: Run) -> dict[str, Array]:
    """The model's arguments for a micro-batch, on the host.

    JAX gets one shape for each padded length, and compiles each once. PyTorch gets the micro-batch without the
    positions that are padding in every sequence.
    """
    size, length = batch.labels.shape
    # The experts' balance loss would count copies, and an FP8 amax would see the activations of padding.
    pads_with_copies = not plan.model.balance_loss
    if run.framework == "jax":
        batch = batch.padded(global_micro_batch_size(plan, run, length), copies=pads_with_copies)
        dtype = "int32"
    else:
        batch = batch.padded(round_up(size, run.batch_shards), copies=pads_with_copies)
        used_length = int(_unpadded_lengths(batch).max())
        multiple = math.lcm(LENGTH_MULTIPLE, 2 * run.length_shards)
        batch = batch.cut(slice(None), round_up(used_length, multiple))
        dtype = "int64"
    inputs = {name: getattr(batch, name).astype(dtype) for name in INPUT_NAMES}
    return inputs if batch.images is None else inputs | {IMAGES: batch.images}


def _unpadded_lengths(batch: Batch) -> Array:
    return (batch.segment_ids != 0).sum(axis=1)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
