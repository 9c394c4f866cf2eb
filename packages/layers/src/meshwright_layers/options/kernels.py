"""The plan's [kernels], and the settings of single ops: [attention] and [portable]."""

from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from meshwright.options import Options
from meshwright_layers.options.values import Dtype, Ratio, split_commas


class KernelOptions(Options):
    """Which kernel serves each op. Left out, it is the best that can.

    A kernel's name is refused if the model will not use that op.
    """

    swap: bool = True
    """Replace modules of a PyTorch model by fused ops, where probes show that both compute the same."""
    attention: str | None = None
    """The kernel for attention over whole sequences and prompts."""
    attention_backward: str | None = None
    """Another kernel for attention's backward pass. Left out, it is that of the forward pass."""
    decode_attention: str | None = None
    """The kernel for attention over a KV cache, in decoding."""
    gated_activation: str | None = None
    """The kernel for a gated MLP's activation, such as SwiGLU or GeGLU."""
    gated_delta_rule: str | None = None
    """The kernel for the linear attention of Gated DeltaNet layers, as in Qwen3.5."""
    grouped_matmul: str | None = None
    """The grouped matmul kernel for a mixture of experts (MoE), dense or quantized, and for its LoRA adapters."""
    linear_cross_entropy: str | None = None
    """The kernel for fused linear cross-entropy: the output head and the loss together."""
    matmul: str | None = None
    """A kernel for dense linear layers: Meshwright's, the JAX decoder's, and any `nnx.Linear`. Left out, they use the
    framework's own matmul.
    """
    norm: str | None = None
    """The kernel for LayerNorm and RMSNorm."""
    quantized_matmul: str | None = None
    """The kernel for quantized linear layers."""
    rotary: str | None = None
    """The kernel for rotary position embedding (RoPE)."""
    short_convolution: str | None = None
    """The kernel for the causal depthwise convolution of hybrid models, such as Qwen3.5 and LFM2."""
    softmax: str | None = None
    """The kernel for the `Softmax` layer."""

    def named(self) -> dict[str, str]:
        """The name of each kernel that is set, by its key."""
        return {op: name for op, name in self if isinstance(name, str)}


class AttentionOptions(Options):
    """The dtypes and the masking of the attention op."""

    dtype: Dtype | None = None
    """`f32`, `bf16` or `f16`, for attention's matmuls and the KV cache. Left out, it is the precision's."""
    softmax_dtype: Dtype | None = None
    """`f32`, `bf16` or `f16`, to which the attention scores are rounded. Left out, it is the kernel's. Only the
    portable and reference kernels take less than f32.
    """
    forget: Annotated[tuple[Ratio, Ratio], BeforeValidator(split_commas)] | None = None
    """Forgetful causal masking: its lowest and highest ratio, such as `[0, 0.15]`. It acts only in training."""

    @field_validator("forget")
    @classmethod
    def _check_range(cls, ratios: tuple[float, float] | None) -> tuple[float, float] | None:
        if ratios is None:
            return None
        lowest, highest = ratios
        if not (lowest <= highest and highest > 0 and lowest < 1):
            raise ValueError("it should be the least and the most ratio, such as [0, 0.15]")
        return ratios


class PortableOptions(Options):
    """The portable kernels' tile sizes. A size also selects that kernel for its op. One left out suits the device."""

    query_block: int | None = Field(None, gt=0)
    """The number of queries in a tile of attention."""
    key_block: int | None = Field(None, gt=0)
    """The number of keys in a tile of attention. In PyTorch a tile takes all keys that it sees, rounded out to this."""
    loss_chunk: int | None = Field(None, gt=0)
    """Chunked cross-entropy: the number of tokens whose logits the loss holds at a time."""

    def keys_by_op(self) -> dict[str, str]:
        """For each op whose tile size is set, a key that sets it."""
        ops = {"query_block": "attention", "key_block": "attention", "loss_chunk": "linear_cross_entropy"}
        return {ops[key]: key for key, size in self if size}
