"""The peak in PyTorch: what autograd, autocast, FSDP2 and the kernels hold."""

from meshwright_sharding.planner.peak.step import Moment, Step
from meshwright_sharding.planner.shares import Share

# The portable attention kernel's queries and most scores in a tile, on a CPU and elsewhere.
_TILE = {True: (128, 2**20), False: (512, 2**26)}
# The most logits that the CPU kernel keeps for a head that trains.
_KEPT_LOGITS = 2**26


def moments(step: Step) -> list[Moment]:
    """At the loss, in the last block's backward pass, and at the embeddings' gradient."""
    size = step.size
    tokens = step.tokens
    head = step.head
    zero = step.options.zero
    block = _kept(step) * tokens
    kept = step.kept_by_all_blocks(block)
    streams = 2 * step.stream * tokens

    def is_fetched(share: Share) -> bool:
        return share.is_gathered or (step.options.offload and share.is_matrix)

    inside = list(filter(is_fetched, step.in_blocks))
    outside = [share for share in step.shares.parameters if is_fetched(share) and not share.in_block]
    weights = sum(share.used * share.count * step.shares.travelling(share) for share in inside)
    gradients = _gradients(inside)
    head_gradient = head.used * 4 * head.part.trainable
    standing = sum(share.used * share.count * share.size for share in outside)
    if zero:  # It keeps the gathered weights for a whole step, and ZeRO-1 the whole gradients too.
        standing = standing + weights + (zero == 1) * (gradients + _gradients(outside))
        weights = 0

    logits = step.logits() * (size + 4 * (size < 4 and not step.has_cpu_kernels))
    if step.has_cpu_kernels:  # The f32 sums of each token, and a tile's part of the head's gradient.
        logits += 4 * step.width * (2 * tokens + head.part.trainable * step.logits() // min(tokens, 1024))
        every = tokens * head.used // step.width
        logits += size * every * (head.part.trainable and every <= _KEPT_LOGITS)
    if step.has_gpu_kernels:
        logits = step.in_the_gpu_loss()
    head_cast = head.used * size * (head.size > size)
    in_flight = ((2 + step.options.prefetch) * weights + 2 * gradients) / step.depth
    return [
        Moment(
            kept + streams + 2 * size * step.width * tokens + logits,
            standing + step.casts() + head_gradient + head_cast + weights / step.depth,
        ),
        Moment(
            kept + step.remat * (block - step.stream * tokens) + streams + step.in_a_chunk() + _passing(step),
            standing + step.casts() + head_gradient * head.is_gathered + step.dequantizing() + in_flight,
        ),
        # The embeddings' gradient is built whole, beside the head's, and FSDP2 copies them to send them.
        Moment(streams, standing + head_gradient * (2 + bool(outside))),
    ]


def _gradients(shares: list[Share]) -> int:
    return sum(share.used * share.count * share.size for share in shares if share.part.trainable)


def _kept(step: Step) -> float:
    """The bytes that a block keeps of a token."""
    numbers = step.queries * (step.shares.length_shards > 1) * 1.0
    # Autocast gives each layer a copy of its input, unless they are joined into one product.
    is_joined = step.is_joined()
    has_copies = step.stream > step.size * step.width and not is_joined
    if is_joined and "dots" not in step.policy and step.chunk == 1:  # An adapter makes the gated product again.
        gated = step.numbers(step.ups, "outputs") > step.numbers(step.downs, "inputs")
        numbers -= gated * step.numbers([it for it in step.downs if it.rank and not it.weight.grouped], "inputs")
    # On a GPU, they make a norm's result again, unless it was cast for them.
    is_remade = is_joined and step.on_gpu and "dots" not in step.policy and step.stream == step.size * step.width
    for readers in () if is_remade else (step.qkv, step.ups * (step.chunk == 1)):
        counts = [layer.per_block for layer in readers if layer.keeps_input and not layer.weight.grouped]
        numbers += step.width * (sum(counts) if has_copies else max(counts, default=0))
    if (ups := step.numbers(step.ups, "outputs")) == step.numbers(step.downs, "inputs"):
        # With no gate, an activation may be written out in Python, and keep its steps.
        numbers += 3 * ups * (step.chunk == 1)
    if step.experts:  # The activation's result, the sorted rows, the experts' outputs, and the router's input.
        copies = 2 + (step.shares.ep > 1)
        numbers += step.numbers(step.experts, "inputs") + copies * step.numbers(step.experts, "outputs") + step.width
    return step.kept_by_both() + step.size * numbers


def _passing(step: Step) -> float:
    """The gradients inside the MLP, or those of a tile of scores, by when the MLP's activations are gone."""
    height, most = _TILE[step.on_cpu]
    scores = step.heads * min(height, step.length) * step.length * (not (step.has_cpu_kernels or step.has_gpu_kernels))
    scores *= min(step.rows, max(1, most // max(1, scores)))
    ups = step.tokens * step.chunk * step.numbers(step.ups, "outputs")
    return step.size * max((1 if step.has_cpu_kernels else 1.5) * ups, 3 * scores - ups)
