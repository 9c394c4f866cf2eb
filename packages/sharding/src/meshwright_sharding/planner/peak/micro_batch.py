"""The sizes in a micro-batch from which both frameworks' peaks are estimated."""

import re
from dataclasses import dataclass

from meshwright.registry import registry
from meshwright_sharding.placement import IN
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.pipelining import Pipelining
from meshwright_sharding.planner.shares import ParameterShard, Shares, total_inputs, total_lora_ranks, total_outputs
from meshwright_sharding.specs import ceil_div

# The portable loss kernel's chunk: its logits on a CPU and elsewhere, and its fewest tokens.
_CPU_CHUNK_LOGITS = 2**23
_ACCELERATOR_CHUNK_LOGITS = 2**27
_FEWEST_CHUNK_TOKENS = 128
# The CPU loss kernel's tile: its tokens by framework, and its part of the vocabulary.
_TILE_TOKENS = {"torch": 1024, "jax": 512}
_TILE_VOCABULARY = 2048
# The most logits that the GPU's loss kernel saves for a head that trains.
_GPU_SAVED_LOGITS = 2**31
_FEWEST_TOKENS_TO_FUSE = 128
_ATTENTION_OUTPUT = re.compile(r"\.(o_proj|out_proj|c_proj|dense|wo)\.")
_DELTA_NET = ".linear_attn."


@dataclass(frozen=True)
class Moment:
    """The bytes in use at a moment that may be the peak."""

    activations: float
    buffers: float


class MicroBatch:
    """One micro-batch on one device.

    Attributes:
        itemsize: The bytes of an element in a matmul.
        length: This device's tokens of each sequence.
        mlp_fraction: The part of the tokens that an MLP takes at a time.
        residual_bytes: The bytes of a token in the residual stream, which has the dtype of the embeddings.
        qkv: The layers that read attention's input.
        ups: The layers that read the MLP's input, and `downs` those that give its output.
        experts: Those of `downs` that are stacks of experts.
        delta_net: The layers of a hybrid's Gated DeltaNet.
        attention_share: The part of the blocks that have attention in its place.
    """

    def __init__(
        self, shares: Shares, sequences: int, seq_len: int, remat: str, hardware: Hardware, pipelining: Pipelining
    ) -> None:
        dims = shares.dims
        self.shares = shares
        self.options = shares.job.options
        self.head = shares.head
        self.head_has_gradient = self.head.part.trainable or shares.adapted_head_numel > 0
        self.itemsize = shares.compute_itemsize
        self.width = dims.width
        self.depth = shares.depth
        self.pipelining = pipelining
        self.residual_bytes = self.head.itemsize * dims.width

        self.sequences = sequences
        self.length = seq_len // shares.length_shards
        self.tokens = sequences * self.length
        mlp_chunk = shares.job.plan.model.mlp_chunk or self.length
        self.mlp_fraction = min(1, mlp_chunk / self.length)
        self.chunks_mlp = self.mlp_fraction < 1

        self.remat_policy = remat
        self.remat = remat != "none"
        self.saves_dots = "dots" in remat

        self.on_cpu = hardware.kind == "cpu"
        self.on_gpu = hardware.kind == "cuda"
        self.has_cpu_kernels = self.on_cpu and self.itemsize < 8 and _has_cpu_kernels(shares.job.framework)
        # The plan may be for another machine, so it is enough that they are installed.
        self.has_gpu_kernels = (
            self.on_gpu and hardware.has_bf16 and self.itemsize == 2 and "triton" in registry().names("kernels")
        )

        attention = [layer for layer in shares.layers if layer.in_attention]
        mlp = [layer for layer in shares.layers if not layer.in_attention]
        self.qkv = [layer for layer in attention if not _ATTENTION_OUTPUT.search(layer.weight.name)]
        self.ups = [layer for layer in mlp if layer.weight.shape[IN] == self.width]
        self.downs = [layer for layer in mlp if layer not in self.ups]
        self.experts = [layer for layer in self.downs if layer.weight.grouped]
        self.delta_net = [layer for layer in attention if _DELTA_NET in layer.weight.name]
        self.attention_share = 1 - sum(layer.per_block for layer in self.delta_net if layer not in self.qkv)
        self.block_parameters = [shard for shard in shares.parameters if shard.in_block]

        splits_heads = not shares.is_torch or any(layer.placed.split_out for layer in attention)
        head_shards = shares.head_shards if splits_heads else 1
        self.heads = dims.heads // head_shards
        self.query_width = self.heads * dims.head_dim
        self.key_width = dims.kv_heads // head_shards * dims.head_dim

    def saved_by_both_frameworks(self) -> float:
        """The bytes that a block saves of a token for the backward pass, in either framework."""
        norms = [
            shard for shard in self.block_parameters if len(shard.weight.shape) == 1 and "weight" in shard.weight.name
        ]
        elements = self._mixer_elements() + total_lora_ranks(self.shares.layers)
        in_mlp = self.residual_bytes if self.chunks_mlp else self.itemsize * self._mlp_elements()
        return sum(map(self._norm_input_bytes, norms)) + self.itemsize * elements + in_mlp

    def saved_by_all_blocks(self, one_block: float) -> float:
        """The bytes at the end of the forward pass, given what a block saves without gradient checkpointing."""
        if not self.remat:
            return self.pipelining.in_flight * self.depth * one_block
        per_token: float = self.residual_bytes
        if self.saves_dots:
            per_token += self.itemsize * self._saved_matmul_outputs()
        return self.pipelining.in_flight * self.depth * self.tokens * per_token - self.saved_on_host()

    def saved_on_host(self) -> int:
        """The inputs of all blocks but the one at work, where those are offloaded."""
        if self.remat_policy != "offload" or self.on_cpu:
            return 0
        return round((self.pipelining.in_flight * self.depth - 1) * self.tokens * self.residual_bytes)

    def mlp_chunk_bytes(self) -> float:
        """What a chunked MLP makes again for one chunk's backward pass."""
        if not self.chunks_mlp:
            return 0
        return self.itemsize * self._mlp_elements() * self.tokens * self.mlp_fraction

    def all_logits(self) -> int:
        return self.tokens * self.head.compute_numel // self.width

    def chunk_logits(self) -> int:
        """The logits in one chunk of the loss."""
        vocab = self.head.compute_numel // self.width
        if self.has_cpu_kernels:
            return self.cpu_tile_tokens() * min(vocab, _TILE_VOCABULARY)
        if self.has_gpu_kernels:
            return min(self.tokens * vocab, _ACCELERATOR_CHUNK_LOGITS)
        most_logits = _CPU_CHUNK_LOGITS if self.on_cpu else _ACCELERATOR_CHUNK_LOGITS
        chunk_tokens = max(_FEWEST_CHUNK_TOKENS, most_logits // vocab)
        chunks = max(1, self.tokens // chunk_tokens)
        return ceil_div(self.tokens, chunks) * vocab

    def cpu_tile_tokens(self) -> int:
        return min(self.tokens, _TILE_TOKENS[self.shares.job.framework])

    def gpu_loss_bytes(self) -> int:
        """A chunk of logits, all that a head which trains saves, and two f32 sums of each token."""
        saved = min(self.all_logits(), _GPU_SAVED_LOGITS) if self.head_has_gradient else 0
        return self.itemsize * (max(self.chunk_logits(), saved // 4) + saved) + 8 * self.width * self.tokens

    def dora_outputs(self) -> float:
        """The elements for a token in one block that DoRA saves for the gradients of its magnitudes."""
        return total_outputs([layer for layer in self.shares.layers if layer.has_dora])

    def fuses_projections(self) -> bool:
        """Whether the linear layers that share an input are one op."""
        return self.tokens >= _FEWEST_TOKENS_TO_FUSE and self.shares.sizes["tp"] == 1

    def cast_weight_bytes(self) -> int:
        """The blocks' weights in the compute dtype, where those are copies."""
        wider = [shard for shard in self.block_parameters if shard.is_matrix and shard.itemsize > self.itemsize]
        if self.on_gpu and self.fuses_projections() and not self.saves_dots:  # Only the experts' casts are saved.
            wider = [shard for shard in wider if shard.weight.grouped]
        return sum(
            shard.compute_numel * shard.count * self.itemsize
            for shard in wider
            if not (shard.is_gathered or self.shares.is_offloaded(shard))
        )

    def dequantizing_bytes(self) -> int:
        """What the largest quantized weight needs on its way to a matmul."""
        quantized = [layer for layer in self.shares.layers if layer.weight.parts[0].role == "codes"]
        largest = max((layer.inputs * layer.outputs for layer in quantized), default=0)
        return largest * (self.itemsize if self.has_gpu_kernels else 8)

    def _mixer_elements(self) -> float:
        """What attention saves of a token. In a hybrid, it is the mean with the Gated DeltaNet layers."""
        in_attention = 2 * self.query_width + 2 * self.key_width
        if not self.delta_net:
            return in_attention
        in_projections = [layer for layer in self.delta_net if layer in self.qkv]
        out_projections = [layer for layer in self.delta_net if layer not in self.qkv]
        # The inputs and results of the convolution, and then the results of the delta rule and of its gated norm.
        in_delta_net = 2 * total_outputs(in_projections) + 2 * total_inputs(out_projections)
        gate = 2 * self.query_width  # Beside such layers, attention's output has a gate.
        return in_delta_net + self.attention_share * (in_attention + gate)

    def _mlp_elements(self) -> float:
        """What an MLP saves of a token, for as long as it saves it."""
        return total_outputs(self.ups) + total_inputs([layer for layer in self.downs if layer.saves_input])

    def _saved_matmul_outputs(self) -> float:
        """The elements for a token under the dots policies.

        PyTorch saves every output, and an adapter's sum too. XLA saves those that the backward pass reads.
        """
        layers = self.shares.layers
        if self.shares.is_torch:
            saved = layers + [layer for layer in layers if layer.lora_rank]
        elif self.chunks_mlp:
            saved = [layer for layer in layers if layer.in_attention]
        else:
            saved = [layer for layer in layers if layer not in self.downs]
        attention_output = self.query_width if self.remat_policy == "dots" else 0
        return total_outputs(saved) + total_lora_ranks(layers) + attention_output

    def _norm_input_bytes(self, norm: ParameterShard) -> float:
        """For a token in one block. A norm that is not of the model's width is of q or of k."""
        if norm.weight.shape[0] == self.width:
            size: float = self.residual_bytes
        else:
            size = (self.query_width + self.key_width) / 2 * self.itemsize
        stacked_layers = norm.weight.stack[0] if norm.weight.stack else 1
        return size * norm.count * stacked_layers / self.depth


def _has_cpu_kernels(framework: str) -> bool:
    kernels = (entry.description for entry in registry().entries("kernels"))
    return any(kernel.name == "cpu" and framework in kernel.frameworks and not kernel.obstacle() for kernel in kernels)
