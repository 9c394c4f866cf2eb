"""The memory that a micro-batch needs at its peak, beyond the state.

*Activations* grow with the tokens. *Buffers* are what the peak has beyond the most activations: gathered,
cast or dequantized weights, and gradients on their way. The terms follow what the portable kernels and autograd keep.
"""

from dataclasses import dataclass

from meshwright_sharding.planner.shares import Layer, Share, Shares

# The portable kernels' logits in a chunk of the loss, and queries and scores in a tile: on a CPU, and elsewhere.
_LOGITS, _FEWEST_TOKENS = {True: 2**23, False: 2**27}, 128
_TILE = {True: (128, 2**20), False: (512, 2**26)}


def working_bytes(shares: Shares, rows: int, length: int, remat: bool, on_cpu: bool) -> dict[str, int]:
    step = (_TorchStep if shares.is_torch else _JaxStep)(shares, rows, length, remat, on_cpu)
    moments = step.moments()
    activations = round(max(activations for activations, _ in moments))
    return {"activations": activations, "buffers": round(max(map(sum, moments))) - activations}


@dataclass
class _Step:
    shares: Shares
    rows: int
    length: int
    remat: bool
    on_cpu: bool

    def __post_init__(self) -> None:
        shares, facts = self.shares, self.shares.facts
        self.tokens, self.size, self.width, self.depth = (
            self.rows * self.length // shares.length_shards,
            shares.compute,
            facts.width,
            facts.depth,
        )
        # The residual stream has the dtype of the embeddings.
        self.stream = shares.head.size * facts.width
        self.attention = [layer for layer in shares.layers if layer.in_attention]
        is_split = not shares.is_torch or any(layer.placed.split_out for layer in self.attention)
        self.heads = facts.heads // (shares.head_shards if is_split else 1)
        self.queries, self.keys = (
            self.heads * facts.head_dim * count // max(1, facts.heads) for count in (facts.heads, facts.kv_heads)
        )
        mlp = [layer for layer in shares.layers if not layer.in_attention]
        self.ups = [layer for layer in mlp if layer.weight.shape[1] == facts.width]
        self.downs = [layer for layer in mlp if layer.weight.shape[1] != facts.width]
        self.norms = [
            share
            for share in shares.parameters
            if share.in_block and len(share.weight.shape) == 1 and share.weight.name.endswith("weight")
        ]
        self.blocks = [share for share in shares.parameters if share.in_block]

    def total(self, layers: list[Layer], side: str) -> float:
        """Numbers per token in one block."""
        return sum(getattr(layer, side) * layer.rows * layer.per_block for layer in layers)

    def norm_inputs(self, share: Share) -> float:
        """Bytes per token in one block. A norm of one head's width is of q or of k."""
        count = share.count * (share.weight.stack or (1,))[0] / self.depth
        return count * (
            self.stream if share.weight.shape[0] == self.width else (self.queries + self.keys) / 2 * self.size
        )

    def logits(self) -> int:
        """Numbers in a chunk of the loss."""
        vocab = self.shares.head.used // self.width
        chunks = max(1, self.tokens // max(_FEWEST_TOKENS, _LOGITS[self.on_cpu] // vocab))
        return -(-self.tokens // chunks) * vocab

    def largest_dense(self) -> int:
        """Numbers in the largest quantized weight."""
        return max(
            (layer.inputs * layer.outputs for layer in self.shares.layers if layer.weight.parts[0].role == "codes"),
            default=0,
        )

    def moments(self) -> list[tuple[float, float]]:
        """(activations, buffers) at each moment that may be the peak."""
        raise NotImplementedError


class _TorchStep(_Step):
    def kept(self) -> float:
        """Bytes per token that one block keeps for the backward pass."""
        size, layers = self.size, self.shares.layers
        kept = sum(map(self.norm_inputs, self.norms)) + size * (2 * self.queries + 2 * self.keys)
        # Autocast gives each layer a copy of its input. Without it, those that share an input share it.
        for readers in (
            [layer for layer in self.attention if layer.placed.cut != 1][:-1] or self.attention[:1],
            self.ups,
        ):
            dense = [layer.per_block for layer in readers if layer.keeps_input and not layer.weight.grouped]
            kept += size * self.width * (sum(dense) if self.stream > size * self.width else max(dense, default=0))
        ups = self.total(self.ups, "outputs")
        kept += size * (ups + self.total([layer for layer in self.downs if layer.keeps_input], "inputs"))
        if len(self.ups) == len(self.downs) and ups == self.total(self.downs, "inputs"):
            kept += size * ups * 3  # An activation written out in Python, as GPT-2's is, keeps its steps.
        if experts := [layer for layer in self.downs if layer.weight.grouped]:
            # The activation's result, the sorted rows, the experts' outputs, and the router's input.
            kept += size * (
                self.total(experts, "inputs") + (2 + (self.shares.ep > 1)) * self.total(experts, "outputs") + self.width
            )
        return kept + size * self.total(layers, "rank") + (self.shares.length_shards > 1) * size * self.queries

    def moments(self) -> list[tuple[float, float]]:
        shares, size, tokens, head, zero = (
            self.shares,
            self.size,
            self.tokens,
            self.shares.head,
            self.shares.job.options.zero,
        )
        block = self.kept() * tokens
        kept = self.depth * (self.stream * tokens if self.remat else block)
        offload = shares.job.options.offload
        gathered = sum(
            s.used * s.count * shares.travelling(s) for s in self.blocks if s.is_gathered or (offload and s.is_matrix)
        )
        outside = [s for s in shares.parameters if not s.in_block and (s.is_gathered or (offload and s.is_matrix))]
        casts = sum(s.used * s.count * size for s in self.blocks if s.is_matrix and s.size > size and not s.is_gathered)
        gradients = sum(s.used * s.count * s.size for s in self.blocks if s.part.trainable and s.is_gathered)
        standing = sum(s.used * s.size * s.count for s in outside) + casts + gathered * bool(zero)
        standing += (zero == 1) * (gradients + sum(s.used * s.size * s.count for s in outside if s.part.trainable))
        head_gradient = head.used * 4 * head.part.trainable
        at_loss = (
            kept + tokens * (2 * self.stream + 2 * size * self.width) + self.logits() * (size + 4 * (size < 4)),
            standing + head_gradient + head.used * size * (head.size > size) + (not zero) * gathered / self.depth,
        )
        height, most = _TILE[self.on_cpu]
        scores = self.heads * min(height, self.length) * self.length // shares.length_shards
        scores *= min(self.rows, max(1, most // max(1, scores)))
        passing = max(
            size * tokens * 1.5 * self.total(self.ups, "outputs"),
            3 * size * scores - size * tokens * self.total(self.ups, "outputs"),
        )
        in_block = (
            kept + self.remat * block + 2 * self.stream * tokens + passing,
            standing
            + head_gradient * head.is_gathered
            + self.largest_dense() * 8
            + (not zero) * (2 + shares.job.options.prefetch) * gathered / self.depth
            + 2 * gradients / self.depth,
        )
        # The embeddings' gradient is built whole, beside the head's, and FSDP2 copies both to send them.
        at_end = (2 * self.stream * tokens, standing - casts + head_gradient * (2 + bool(outside)))
        return [at_loss, in_block, at_end]


class _JaxStep(_Step):
    def kept(self) -> float:
        size, layers = self.size, self.shares.layers
        kept = sum(map(self.norm_inputs, self.norms)) + size * (2 * self.queries + 2 * self.keys) + 4 * self.heads
        inputs = max((layer.inputs for layer in self.attention if layer.keeps_input), default=0)
        kept += size * (
            inputs + self.queries * bool(inputs) + self.width * any(layer.keeps_input for layer in self.ups)
        )
        kept += size * (
            self.total(self.ups, "outputs") + self.total([layer for layer in self.downs if layer.keeps_input], "inputs")
        )
        return kept + size * self.total(layers, "rank")

    def moments(self) -> list[tuple[float, float]]:
        shares, size, tokens, head = self.shares, self.size, self.tokens, self.shares.head
        block = self.kept() * tokens
        kept = self.depth * (self.stream * tokens if self.remat else block)
        gradients = sum(s.kept * s.count * s.size for s in self.blocks if s.part.trainable)
        casts = sum(
            s.used * s.count * size for s in self.blocks if s.is_matrix and s.size > size and not s.is_gathered
        ) * (not self.remat)
        # XLA makes room for the scan's stack of gradients before the backward pass begins.
        standing, trains, is_half = casts + gradients, head.part.trainable, size < 4
        # The bytes for each logit, and the copies in an expanded ragged product, are fitted to XLA's CPU back end.
        is_one_chunk = self.logits() * self.width >= tokens * head.used
        logits = self.logits() * ((6 + is_one_chunk) if is_half else (4 + 4 * is_one_chunk))
        expanded = sum(
            9 * 4 * layer.weight.stack[-1] // shares.ep * layer.rows * layer.inputs
            for layer in self.downs
            if layer.weight.grouped
        )
        # The head is gathered, cast and transposed, and its gradient is transposed back.
        copies = head.size * head.is_gathered + size * (head.size > size) + size + 8 * trains
        at_loss = (kept + logits, standing + head.used * copies)
        in_block = (
            kept + block * (1 + self.remat) + self.on_cpu * expanded * tokens,
            standing + head.used * 4 * trains + self.largest_dense() * 8,
        )
        return [at_loss, in_block]
