"""The sizes that the models of both frameworks' peaks share."""

import re
from dataclasses import dataclass

from meshwright.registry import registry
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.shares import Layer, Share, Shares

# The portable loss kernel's logits in a chunk, on a CPU and elsewhere, and its fewest tokens.
_LOGITS = {True: 2**23, False: 2**27}
_FEWEST_TOKENS = 128
# The CPU kernel's tile of logits: its tokens in PyTorch and in JAX, and its part of the vocabulary.
_TILE_TOKENS = {True: 1024, False: 512}
_TILE_VOCABULARY = 2048
_KEPT_ON_A_GPU = 2**31
_FEWEST_JOINED = 128
_ATTENTION_OUTPUT = re.compile(r"\.(o_proj|out_proj|c_proj|dense|wo)\.")


@dataclass(frozen=True)
class Moment:
    """The bytes in use at a moment that may be the peak."""

    activations: float
    buffers: float


class Step:
    """One micro-batch on one device. `size` is the bytes of a number in a product."""

    def __init__(self, shares: Shares, rows: int, length: int, remat: str, hardware: Hardware) -> None:
        on_cpu = hardware.kind == "cpu"
        self.shares = shares
        self.rows = rows
        self.policy = remat
        self.remat = remat != "none"
        self.on_cpu = on_cpu
        facts = shares.facts
        self.options = shares.job.options
        self.head = shares.head
        self.size = shares.compute
        self.width = facts.width
        self.depth = facts.depth
        self.length = length // shares.length_shards
        self.tokens = rows * self.length
        chunk = shares.job.plan.model.mlp_chunk or self.length
        #: The share of the tokens that an MLP takes at a time.
        self.chunk = min(1, chunk / self.length)
        #: The bytes of a token in the residual stream, which has the dtype of the embeddings.
        self.stream = self.head.size * facts.width
        self.has_cpu_kernels = on_cpu and self.size < 8 and _has_cpu_kernels("torch" if shares.is_torch else "jax")
        self.on_gpu = hardware.kind == "cuda"
        # The plan may be for another machine, so it is enough that they are installed.
        self.has_gpu_kernels = (
            self.on_gpu and hardware.has_bf16 and self.size == 2 and "triton" in registry().names("kernels")
        )

        attention = [layer for layer in shares.layers if layer.in_attention]
        self.qkv = [layer for layer in attention if not _ATTENTION_OUTPUT.search(layer.weight.name)]
        self.ups = [layer for layer in shares.layers if not layer.in_attention and layer.weight.shape[1] == self.width]
        self.downs = [layer for layer in shares.layers if not layer.in_attention and layer not in self.ups]
        self.experts = [layer for layer in self.downs if layer.weight.grouped]
        is_split = not shares.is_torch or any(layer.placed.split_out for layer in attention)
        self.heads, kv_heads = (n // (shares.head_shards if is_split else 1) for n in (facts.heads, facts.kv_heads))
        self.queries = self.heads * facts.head_dim
        self.keys = kv_heads * facts.head_dim
        self.in_blocks = [share for share in shares.parameters if share.in_block]

    def numbers(self, layers: list[Layer], side: str) -> float:
        """The inputs, outputs or rank of these layers, for one token in one block."""
        return float(sum(getattr(layer, side) * layer.rows * layer.per_block for layer in layers))

    def kept_by_both(self) -> float:
        """The bytes that a block keeps of a token in either framework."""
        norms = [share for share in self.in_blocks if len(share.weight.shape) == 1 and "weight" in share.weight.name]
        numbers = 2 * self.queries + 2 * self.keys + self.numbers(self.shares.layers, "rank")
        hidden = self.size * self.hidden() if self.chunk == 1 else self.stream
        return sum(map(self._norm_input, norms)) + self.size * numbers + hidden

    def hidden(self) -> float:
        """The numbers that an MLP keeps of a token, for as long as it keeps them."""
        inputs = self.numbers([layer for layer in self.downs if layer.keeps_input], "inputs")
        return self.numbers(self.ups, "outputs") + inputs

    def in_a_chunk(self) -> float:
        return self.size * self.hidden() * self.tokens * self.chunk * (self.chunk < 1)

    def kept_by_all_blocks(self, block: float) -> float:
        if not self.remat:
            return self.depth * block
        return self.depth * self.tokens * (self.stream + self.size * (self.policy != "full") * self._products())

    def _products(self) -> float:
        """PyTorch keeps them all, and an adapter's sum too. XLA keeps those that the backward pass reads."""
        layers = self.shares.layers
        attention = self.queries * (self.policy == "dots")
        if self.shares.is_torch:
            layers = layers + [layer for layer in layers if layer.rank]
        else:
            layers = [layer for layer in layers if layer not in self.downs and (self.chunk == 1 or layer.in_attention)]
        return self.numbers(layers, "outputs") + self.numbers(self.shares.layers, "rank") + attention

    def logits(self) -> int:
        """The numbers in a chunk of the loss."""
        vocab = self.head.used // self.width
        if self.has_cpu_kernels:
            return min(self.tokens, _TILE_TOKENS[self.shares.is_torch]) * min(vocab, _TILE_VOCABULARY)
        if self.has_gpu_kernels:
            return min(self.tokens * vocab, _LOGITS[False])
        chunks = max(1, self.tokens // max(_FEWEST_TOKENS, _LOGITS[self.on_cpu] // vocab))
        return -(-self.tokens // chunks) * vocab

    def in_the_gpu_loss(self) -> int:
        """The bytes of a chunk of logits, of all that a head which trains keeps, and of two f32 sums of each token."""
        every = self.tokens * self.head.used // self.width
        kept = min(every, _KEPT_ON_A_GPU) if self.head.part.trainable else 0
        return self.size * (max(self.logits(), kept // 4) + kept) + 8 * self.width * self.tokens

    def is_joined(self) -> bool:
        """Whether the linear layers that share an input are one op."""
        return self.tokens >= _FEWEST_JOINED and self.shares.sizes["tp"] == 1

    def casts(self) -> int:
        """The bytes of the blocks' weights in the products' dtype, where those are copies."""
        wider = [share for share in self.in_blocks if share.is_matrix and share.size > self.size]
        if self.on_gpu and self.is_joined() and "dots" not in self.policy:  # Only the experts' casts are kept.
            wider = [share for share in wider if share.weight.grouped]
        return sum(share.used * share.count * self.size for share in wider if not share.is_gathered)

    def dequantizing(self) -> int:
        """The bytes that the largest quantized weight needs on its way to a product."""
        quantized = [layer for layer in self.shares.layers if layer.weight.parts[0].role == "codes"]
        return (self.size if self.has_gpu_kernels else 8) * max(
            (layer.inputs * layer.outputs for layer in quantized), default=0
        )

    def _norm_input(self, norm: Share) -> float:
        """A norm that is not of the model's width is of q or of k."""
        each = self.stream if norm.weight.shape[0] == self.width else (self.queries + self.keys) / 2 * self.size
        return each * norm.count * (norm.weight.stack or (1,))[0] / self.depth


def _has_cpu_kernels(framework: str) -> bool:
    kernels = (entry.description for entry in registry().entries("kernels"))
    return any(it.name == "cpu" and framework in it.frameworks and not it.obstacle() for it in kernels)
