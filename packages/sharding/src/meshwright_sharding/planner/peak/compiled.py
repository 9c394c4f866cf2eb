"""The peak in JAX. The copies that XLA makes are counted from its CPU back end's buffer assignments."""

from meshwright_sharding.planner.peak.step import Moment, Step


def moments(step: Step) -> list[Moment]:
    """At the loss, and in the last block's backward pass."""
    size = step.size
    tokens = step.tokens
    head = step.head
    trains = step.head.part.trainable
    # The inputs of attention and of the MLP, and attention's output again, outside its tiles.
    inputs = (step.width + step.queries) * any(layer.keeps_input for layer in step.qkv)
    inputs += step.width * any(layer.keeps_input for layer in step.ups)
    block = (step.kept_by_both() + size * inputs + 4 * step.heads) * tokens
    kept = step.kept_by_all_blocks(block)
    # XLA makes room for the scan's stack of gradients before the backward pass begins.
    standing = sum(share.kept * share.count * share.size for share in step.in_blocks if share.part.trainable)
    standing += step.casts() * (not step.remat)

    is_one_chunk = step.logits() * step.width >= tokens * head.used
    logits = step.logits() * (6 + is_one_chunk if size < 4 else 4 + 4 * is_one_chunk)
    # The head is gathered, cast and transposed, and its gradient is transposed back.
    head_copies = head.size * head.is_gathered + size * (head.size > size) + size + 8 * trains
    if step.has_cpu_kernels:  # They take the head a part at a time.
        logits = step.logits() * (4 + size * (size < 4))
        head_copies = head_copies - size - 4 * trains
    if step.has_gpu_kernels:
        logits = step.in_the_gpu_loss()
        head_copies = head_copies - size - 4 * trains
    # With the CPU kernels, the MLP's products are f32 before they are narrowed, and joined before they are cut.
    wide = step.has_cpu_kernels * 4 * step.numbers(step.ups, "outputs") * (3 if size < 4 else not step.remat) * tokens
    # On a CPU, a ragged product is taken for every expert, in nine f32 arrays at once.
    local = max((layer.weight.stack[-1] // step.shares.ep for layer in step.experts), default=0)
    expanded = step.on_cpu * 9 * 4 * local * step.numbers(step.experts, "inputs") * tokens
    return [
        Moment(kept + logits, standing + head.used * head_copies),
        Moment(
            kept + block * (1 + step.remat) + step.in_a_chunk() + (expanded + wide) * step.chunk,
            standing + head.used * 4 * trains + step.dequantizing(),
        ),
    ]
