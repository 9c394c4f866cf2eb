"""The peak memory in PyTorch: what autograd, autocast, FSDP2 and the kernels hold."""

from meshwright_sharding.planner.peak.micro_batch import MicroBatch, Moment
from meshwright_sharding.planner.shares import Layer, ParameterShard, total_inputs, total_outputs

# The portable attention kernel's tile: its queries, and its most scores.
_CPU_TILE = (128, 2**20)
_ACCELERATOR_TILE = (512, 2**26)
# The most logits that the CPU's loss kernel saves for a head that trains.
_CPU_SAVED_LOGITS = 2**26


def moments(batch: MicroBatch) -> list[Moment]:
    """At the loss, in the last block's backward pass, and at the embeddings' gradient."""
    head = batch.head
    one_block = _saved_per_token(batch) * batch.tokens
    saved = batch.saved_by_all_blocks(one_block)
    residual = batch.residual_bytes * batch.tokens
    residuals = 2 * residual
    head_gradient = head.compute_numel * 4 if head.part.trainable else 0

    # What FSDP2 all-gathers, or fetches from the host.
    fetched = [shard for shard in batch.shares.parameters if _is_fetched(batch, shard)]
    in_blocks = [shard for shard in fetched if shard.in_block]
    outside_blocks = [shard for shard in fetched if not shard.in_block]
    block_weights = sum(
        shard.compute_numel * shard.count * batch.shares.gathered_itemsize(shard) for shard in in_blocks
    )
    resident = sum(shard.compute_numel * shard.count * shard.itemsize for shard in outside_blocks)
    if batch.options.zero:  # It keeps the gathered weights for a whole step.
        resident += block_weights
        block_weights = 0
    if batch.options.zero == 1:  # And the unsharded gradients too.
        resident += _gradient_bytes(fetched)
    casts = batch.cast_weight_bytes() * batch.pipelining.in_flight

    head_cast = head.compute_numel * batch.itemsize if head.itemsize > batch.itemsize else 0
    at_loss = Moment(
        saved + residuals + 2 * batch.itemsize * batch.width * batch.tokens + _loss_bytes(batch),
        resident + casts + head_gradient + head_cast + _adapted_head_bytes(batch) + block_weights / batch.depth,
    )

    recomputed = one_block - residual if batch.remat else 0
    unsharded_head_gradient = head_gradient if head.is_gathered else 0
    in_flight = ((2 + batch.options.prefetch) * block_weights + 2 * _gradient_bytes(in_blocks)) / batch.depth
    in_last_block = Moment(
        saved + recomputed + residuals + batch.mlp_chunk_bytes() + _transient_gradient_bytes(batch),
        resident + casts + unsharded_head_gradient + batch.dequantizing_bytes() + in_flight,
    )

    # The embeddings' gradient is built whole, beside the head's, and FSDP2 copies them to send them.
    at_embeddings = Moment(residuals, resident + head_gradient * (3 if outside_blocks else 2))
    at_ends = [at_embeddings] if batch.shares.position in (None, 0) else []
    return [at_loss, in_last_block, *at_ends] if batch.shares.has_head else [in_last_block, *at_ends]


def _is_fetched(batch: MicroBatch, shard: ParameterShard) -> bool:
    return shard.is_gathered or batch.shares.is_offloaded(shard)


def _gradient_bytes(shards: list[ParameterShard]) -> int:
    return sum(shard.compute_numel * shard.count * shard.itemsize for shard in shards if shard.part.trainable)


def _adapted_head_bytes(batch: MicroBatch) -> int:
    """The weight that the loss takes and its gradient, and the head in f32, which DoRA saves."""
    widened = 4 * batch.shares.dora_head_numel if batch.head.itemsize < 4 else 0
    return 2 * batch.itemsize * batch.shares.adapted_head_numel + widened


def _loss_bytes(batch: MicroBatch) -> int:
    if batch.has_gpu_kernels:
        return batch.gpu_loss_bytes()
    logits = batch.chunk_logits()
    if not batch.has_cpu_kernels:
        widened = 4 if batch.itemsize < 4 else 0
        return logits * (batch.itemsize + widened)
    total = logits * batch.itemsize + 4 * batch.width * 2 * batch.tokens  # A tile, and the f32 sums of each token.
    if batch.head_has_gradient:
        total += 4 * batch.width * (logits // batch.cpu_tile_tokens())  # A tile's part of the head's gradient.
        if batch.all_logits() <= _CPU_SAVED_LOGITS:
            total += batch.itemsize * batch.all_logits()
    return total


def _saved_per_token(batch: MicroBatch) -> float:
    """The bytes that a block saves of a token."""
    elements: float = batch.query_width if batch.shares.length_shards > 1 else 0
    up_outputs = total_outputs(batch.ups)
    down_inputs = total_inputs(batch.downs)
    is_fused = batch.fuses_projections() and not batch.saves_dots
    is_gated = up_outputs > down_inputs
    if is_fused and is_gated and not batch.chunks_mlp:  # An adapter computes the gated activation again.
        adapted = [layer for layer in batch.downs if layer.lora_rank and not layer.weight.grouped]
        elements -= total_inputs([layer for layer in adapted if not layer.has_dora])
    elements += batch.dora_outputs()

    # Fused projections compute a norm's result again, unless it was cast for them.
    recomputes_norms = is_fused and batch.residual_bytes == batch.itemsize * batch.width
    if not recomputes_norms:
        elements += _saved_input_elements(batch, batch.qkv)
        if not batch.chunks_mlp:
            elements += _saved_input_elements(batch, batch.ups)

    if up_outputs == down_inputs and not batch.chunks_mlp:
        # With no gate, an activation may be written out in Python, and save its steps.
        elements += 3 * up_outputs
    if batch.experts:  # The activation's result, the sorted rows, the experts' outputs, and the router's input.
        copies = 3 if batch.shares.expert_shards > 1 else 2
        elements += total_inputs(batch.experts) + copies * total_outputs(batch.experts) + batch.width
    return batch.saved_by_both_frameworks() + batch.itemsize * elements


def _saved_input_elements(batch: MicroBatch, layers: list[Layer]) -> float:
    """For layers that share an input. Autocast gives each a copy of it, unless they are fused."""
    counts = [layer.per_block for layer in layers if layer.saves_input and not layer.weight.grouped]
    has_copies = batch.residual_bytes > batch.itemsize * batch.width and not batch.fuses_projections()
    return batch.width * (sum(counts) if has_copies else max(counts, default=0))


def _transient_gradient_bytes(batch: MicroBatch) -> float:
    """The gradients inside the MLP, or those of a tile of scores, by when the MLP's activations are gone."""
    up_outputs = batch.tokens * batch.mlp_fraction * total_outputs(batch.ups)
    in_mlp = up_outputs if batch.has_cpu_kernels else 1.5 * up_outputs
    in_attention = 3 * _tile_scores(batch) - up_outputs
    return batch.itemsize * max(in_mlp, in_attention)


def _tile_scores(batch: MicroBatch) -> int:
    """The scores that the portable attention kernel holds at a time."""
    if batch.has_cpu_kernels or batch.has_gpu_kernels:
        return 0
    queries, most_scores = _CPU_TILE if batch.on_cpu else _ACCELERATOR_TILE
    per_sequence = batch.heads * min(queries, batch.length) * batch.length
    sequences = min(batch.sequences, max(1, most_scores // max(1, per_sequence)))
    return per_sequence * sequences
