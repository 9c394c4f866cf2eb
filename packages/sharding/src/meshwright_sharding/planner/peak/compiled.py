"""The peak memory in JAX. The copies that XLA makes are counted from its CPU backend's buffer assignments."""

from meshwright.modules.keys import FUSED_LINEAR
from meshwright_sharding.planner.peak.micro_batch import MicroBatch, Moment
from meshwright_sharding.planner.shares import total_inputs, total_outputs


def moments(batch: MicroBatch) -> list[Moment]:
    """At the loss, and in the last block's backward pass."""
    one_block = _saved_per_token(batch) * batch.tokens
    saved = batch.saved_by_all_blocks(one_block)
    # XLA makes room for the scan's stack of gradients before the backward pass begins.
    trained = [shard for shard in batch.block_parameters if shard.part.trainable]
    on_device = [shard for shard in trained if not batch.shares.is_offloaded(shard)]
    resident = sum(shard.stored_numel * shard.count * shard.itemsize for shard in on_device)
    if _overwrites_gradients(batch):
        resident = 0
    if batch.shares.sizes["pp"] > 1:  # And for their sum over the pipeline's ticks.
        resident *= 2
    for shard in filter(batch.shares.is_offloaded, batch.block_parameters):  # One layer, its cast and its gradient.
        resident += shard.stored_numel * shard.count * shard.itemsize * (2 + shard.part.trainable) // batch.depth
    if not batch.remat:
        resident += batch.cast_weight_bytes()

    at_loss = Moment(saved + _loss_bytes(batch), resident + _head_copy_bytes(batch) + _adapted_head_bytes(batch))

    # A step of the scan takes one period of a hybrid's blocks out of the stacks.
    period = 1 / max(batch.attention_share, 1 / batch.depth)
    block_copies = 2 if batch.remat else period
    in_mlp = (_ragged_matmul_bytes(batch) + _wide_mlp_bytes(batch)) * batch.mlp_fraction
    head_gradient = batch.head.compute_numel * 4 if batch.head.part.trainable else 0
    in_last_block = Moment(
        saved + (one_block * block_copies + batch.mlp_chunk_bytes() + in_mlp) * batch.pipelining.at_a_time,
        resident + head_gradient + batch.dequantizing_bytes(),
    )
    return [at_loss, in_last_block]


def _saved_per_token(batch: MicroBatch) -> float:
    """The bytes that a block saves of a token."""
    inputs = 0.0
    if _recomputes_cheap_ops(batch):
        inputs -= total_inputs([layer for layer in batch.downs if layer.saves_input and not batch.chunks_mlp])
    else:
        if any(layer.saves_input for layer in batch.qkv):  # Attention's input, and its output again, outside its tiles.
            inputs += batch.width + batch.query_width
        if any(layer.saves_input for layer in batch.ups):
            inputs += batch.width
    return batch.saved_by_both_frameworks() + batch.itemsize * inputs + 4 * (batch.heads + batch.dora_outputs())


def _is_on_one_cpu(batch: MicroBatch) -> bool:
    return batch.on_cpu and max(batch.shares.sizes.values()) == 1


def _overwrites_gradients(batch: MicroBatch) -> bool:
    """Whether the stack is the gradients themselves, as it is in a step of one micro-batch."""
    plan = batch.shares.job.plan
    is_text = getattr(plan.section("objective"), "example", "text") == "text"
    return _is_on_one_cpu(batch) and is_text and plan.data.batch_size <= batch.sequences


def _recomputes_cheap_ops(batch: MicroBatch) -> bool:
    """Whether the results of the norms and of the activation are not saved."""
    return bool(FUSED_LINEAR.own(batch.shares.job.model)) and _is_on_one_cpu(batch) and not batch.remat


def _loss_bytes(batch: MicroBatch) -> int:
    if batch.has_gpu_kernels:
        return batch.gpu_loss_bytes()
    logits = batch.chunk_logits()
    is_narrow = batch.itemsize < 4
    if batch.has_cpu_kernels:
        return logits * (4 + batch.itemsize if is_narrow else 4)
    is_one_chunk = logits * batch.width >= batch.tokens * batch.head.compute_numel
    if is_one_chunk:
        return logits * (7 if is_narrow else 8)
    return logits * (6 if is_narrow else 4)


def _head_copy_bytes(batch: MicroBatch) -> int:
    """The head is gathered, cast and transposed, and its gradient is transposed back."""
    head = batch.head
    gathered = head.itemsize if head.is_gathered else 0
    cast = batch.itemsize if head.itemsize > batch.itemsize else 0
    gradient = 4 if head.part.trainable else 0
    # The kernels take the head a part at a time.
    transposed = 0 if batch.has_cpu_kernels or batch.has_gpu_kernels else batch.itemsize + gradient
    return head.compute_numel * (gathered + cast + gradient + transposed)


def _adapted_head_bytes(batch: MicroBatch) -> int:
    """The weight that the loss takes and its gradient, and what DoRA multiplies, all in f32."""
    return 4 * (2 * batch.shares.adapted_head_numel + batch.shares.dora_head_numel)


def _wide_mlp_bytes(batch: MicroBatch) -> float:
    """With the CPU kernels, the MLP's matmuls give f32 before it is narrowed, and are fused before they are split."""
    if not batch.has_cpu_kernels:
        return 0
    if batch.itemsize < 4:
        copies = 3
    elif batch.remat:
        copies = 0
    else:
        copies = 1
    return 4 * total_outputs(batch.ups) * copies * batch.tokens


def _ragged_matmul_bytes(batch: MicroBatch) -> float:
    """On a CPU, a ragged matmul is taken for every expert, in nine f32 arrays at once."""
    if not batch.on_cpu:
        return 0
    local_experts = max((layer.weight.stack[-1] // batch.shares.expert_shards for layer in batch.experts), default=0)
    return 9 * 4 * local_experts * total_inputs(batch.experts) * batch.tokens
