"""The plan sections that this package adds."""

import json
import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from meshwright.arrays import float_name
from meshwright.interfaces import Quantizer
from meshwright.options import MAY_CHANGE_ON_RESUME, FileText, ModelName, Names, Options, PlanPath
from meshwright.plan import choose


def _split_commas(value: Any) -> Any:
    return value.strip("[]").split(",") if isinstance(value, str) else value


def _float_of_32_bits_or_fewer(text: str) -> str:
    name = float_name(text)
    if name == "float64":
        raise ValueError("it should be f32, bf16 or f16")
    return name


def _as_json(value: Any) -> Any:
    """Parse text as JSON where it is JSON. A flag's value is text, and so is YAML's 1e-5."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return str(value) if isinstance(value, FileText) else value


def _as_ids(value: Any) -> Any:
    if isinstance(value, str):
        return [item for item in _split_commas(value) if item.strip()]
    if isinstance(value, list | tuple) and any(isinstance(item, bool) for item in value):
        raise ValueError("it should be a list of token ids")
    return [value] if type(value) is int else value


def _as_strings(value: Any) -> Any:
    """Commas and spaces are part of a string, so only JSON makes a list of several."""
    if not isinstance(value, str):
        return value
    parsed = _as_json(value)
    is_list = isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed)
    return parsed if is_list else [value]


def _unique(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


_TokenIds = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**30)], ...], BeforeValidator(_as_ids), AfterValidator(_unique)
]
_Strings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_strings)]
_Dtype = Annotated[str, AfterValidator(_float_of_32_bits_or_fewer)]
_Ratio = Annotated[float, Field(ge=0, le=1)]
_Factors = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_split_commas)]


class ModelOptions(Options):
    """Which model to load or to train from scratch, and how it runs."""

    name: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A pretrained model or a LoRA adapter: its name on the Hugging Face Hub, or a folder."""
    revision: str = Field("main", min_length=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A branch, tag or commit on the Hub."""
    token: SecretStr | None = Field(None, exclude=True)
    """The Hub's access token, for private and gated models. It is never written out. Left out, it is `HF_TOKEN` or the
    saved login.
    """
    cache_dir: PlanPath | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The folder that caches downloads. Left out, it is huggingface_hub's cache."""
    offline: bool = Field(False, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Offline mode: use only the cache, as `HF_HUB_OFFLINE=1` does."""
    trust_remote_code: bool = Field(False, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Run the custom Python code that comes with the model."""
    from_config: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Train from scratch, with random init, in place of `name`. It is a model family's name, a config file, or a folder
    or a model on the Hub whose config to use.
    """
    config: Annotated[dict[str, Any], BeforeValidator(_as_json)] = Field(default_factory=dict)
    """Overrides of keys in the model's config, such as `{ num_hidden_layers = 4 }`."""
    tokenizer: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A model on the Hub, or a folder, whose tokenizer to use. Left out, it is the model's own."""
    add_tokens: Names = ()
    """New tokens to add to the tokenizer's vocabulary. The embeddings are resized to hold them."""
    context: int | None = Field(None, ge=2)
    """A longer context length, in tokens. Alone it only moves the limit: `[rotary]` (RoPE scaling) stretches the
    trained positions over it. Left out, it is the model's.
    """
    remat: Literal["none", "dots", "dots_no_batch", "full"] = Field("none", json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Gradient checkpointing, also called activation checkpointing or rematerialization. For the backward pass, each
    block keeps everything (`none`), the outputs of linear layers and attention (`dots`), those of linear layers
    (`dots_no_batch`), or only its input (`full`), and recomputes the rest. Left out, `train` takes `full` if nothing
    else fits in memory.
    """
    mlp_chunk: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Chunked MLP: how many tokens of a sequence an MLP takes at a time, keeping none of their hidden activations. Left
    out, it takes whole sequences.
    """
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout rate, for all of the model's dropout. Left out, it is 0 for a model that is loaded, and `prepare`
    leaves a model's own rates.
    """
    balance_loss: float = Field(0.0, ge=0)
    """The weight of the auxiliary load-balancing loss of a mixture of experts (MoE). It makes the result depend on the
    micro-batch size and the mesh.
    """

    @property
    def origin(self) -> str | None:
        """`name`, or else `from_config`."""
        return self.name or self.from_config

    @field_validator("add_tokens")
    @classmethod
    def _check_tokens(cls, tokens: Names) -> Names:
        if "" in tokens or len(set(tokens)) < len(tokens):
            raise ValueError("each token should be given once, and none be empty")
        return tuple(map(str, tokens))


class AttentionOptions(Options):
    """The dtypes and the masking of the attention op."""

    dtype: _Dtype | None = None
    """`f32`, `bf16` or `f16`, for attention's matmuls and the KV cache. Left out, it is the precision's."""
    softmax_dtype: _Dtype | None = None
    """`f32`, `bf16` or `f16`, to which the attention scores are rounded. Left out, it is the kernel's. Only the
    portable and reference kernels take less than f32.
    """
    forget: Annotated[tuple[_Ratio, _Ratio], BeforeValidator(_split_commas)] | None = None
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


class RotaryOptions(Options):
    """RoPE scaling: changes the rotary embedding for a longer context. The kinds and their keys are transformers'.

    A key that is left out keeps the model's own value. With a new kind, all but `theta` take transformers' defaults.
    """

    name: Literal["default", "linear", "dynamic", "yarn", "longrope", "llama3"] | None = None
    """The kind of RoPE scaling (`rope_type`), which says how the frequencies are stretched."""
    theta: float | None = Field(None, gt=1)
    """The base of the frequencies (`rope_theta`)."""
    factor: float | None = Field(None, ge=1)
    """The scaling factor: the new context length over the trained one. `model.context` gives it too."""
    attention_factor: float | None = Field(None, gt=0)
    """For `yarn` and `longrope`: the factor on the rotated queries and keys."""
    beta_fast: float | None = Field(None, gt=0)
    """For `yarn`: pairs of features that rotate more often than this in the trained context are not slowed."""
    beta_slow: float | None = Field(None, gt=0)
    """For `yarn`: pairs of features that rotate less often than this in the trained context are slowed in full."""
    low_freq_factor: float | None = Field(None, gt=0)
    """For `llama3`: pairs of features that rotate less often than this in the trained context are slowed in full."""
    high_freq_factor: float | None = Field(None, gt=0)
    """For `llama3`: pairs of features that rotate more often than this in the trained context are not slowed."""
    short_factor: _Factors | None = None
    """For `longrope`: the divisor of each pair's frequency, in a document that fits the trained context."""
    long_factor: _Factors | None = None
    """For `longrope`: the divisor of each pair's frequency, in a longer document."""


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


class CacheOptions(Options):
    """The KV cache of generation."""

    name: Literal["dense", "sliding", "paged"] | None = None
    """The kind of KV cache. Left out, it is `sliding` in a layer that has a sliding window."""
    window: int | None = Field(None, gt=0)
    """For `sliding` and `paged`: the sliding window, in tokens that a query sees. Left out, it is each layer's own."""
    page_size: int = Field(16, gt=0)
    """For `paged`: the number of tokens in a page."""
    quant: str | None = None
    """KV cache quantization: `int8`, `fp8`, `nf4` or `fp4`. Left out, keys and values are not quantized."""
    block_size: int | None = Field(None, gt=0)
    """With `quant`: the number of features that share a scale. Left out, it is that quantizer's."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key, requirement, is_met in (
            ("window", 'cache.name = "sliding" or "paged"', self.name in ("sliding", "paged")),
            ("page_size", 'cache.name = "paged"', self.name == "paged"),
            ("block_size", "cache.quant", self.quant is not None),
        ):
            if not is_met and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"cache.{key} needs {requirement}. Set that, or remove the key.")
        quantizer = self.quantizer()
        if quantizer is not None and (quantizer.has_scale_table or quantizer.train):
            raise ValueError(f'cache.quant = "{self.quant}" cannot round a token at a time. Use int8, fp8, nf4 or fp4.')
        return self

    def quantizer(self) -> Quantizer | None:
        """The quantizer that `quant` and `block_size` describe."""
        if self.quant is None:
            return None
        sizes = {"block_size": self.block_size} if self.block_size else {}
        quantizer: Quantizer = choose("quantizers", {"name": self.quant, **sizes}, Quantizer, "cache")
        return quantizer


class GenerateOptions(Options):
    """Text generation and sampling. With no `temperature`, `top_k` or `top_p`, decoding is greedy."""

    max_new_tokens: int = Field(256, gt=0)
    """The maximum number of tokens in an answer."""
    temperature: float | None = Field(None, ge=0)
    """The sampling temperature, which divides the logits; 0 is greedy. Left out, it is 1 with `top_k` or `top_p`, and
    else 0.
    """
    top_k: int | None = Field(None, gt=0)
    """Top-k sampling: sample only among this many of the likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Nucleus (top-p) sampling: sample only among the likeliest tokens that together have this probability."""
    chat: bool | None = None
    """Whether to apply the chat template to a text prompt, as a user's message. Left out, it is as in the model's
    fine-tuning, or else true if there is a chat template.
    """
    system: str | None = None
    """A system prompt for the chats that have none. Left out, it is the one that the model was fine-tuned with, which
    an empty text removes.
    """
    template_variables: Annotated[dict[str, Any], BeforeValidator(_as_json)] = Field(default_factory=dict)
    """Variables for the chat template, such as `{ enable_thinking = false }`. They override those of the model's
    fine-tuning.
    """
    stop: _Strings = ()
    """Stop strings: texts that end an answer, and are left out of it. A flag gives one, or a JSON list."""
    batch_size: int = Field(8, gt=0)
    """The number of prompts that are answered at a time. It does not change the answers."""
    ignore_eos: bool = False
    """Keep generating after an end-of-sequence (EOS) token or another stop token."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("generate.temperature = 0 is greedy, and leaves top_k and top_p nothing to do. Raise it.")
        if self.system is not None and self.chat is False:
            raise ValueError("generate.system is a chat's message, and generate.chat is false. Remove one.")
        if self.template_variables and self.chat is False:
            raise ValueError("generate.template_variables is for chats, and generate.chat is false. Remove one.")
        return self

    @property
    def is_greedy(self) -> bool:
        return not (self.temperature or self.top_k or self.top_p)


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
    softmax: str | None = None
    """The kernel for the `Softmax` layer."""

    def named(self) -> dict[str, str]:
        """The name of each kernel that is set, by its key."""
        return {op: name for op, name in self if isinstance(name, str)}


class LoraOptions(Options):
    """LoRA: low-rank adapters that train beside frozen weights. Without this section, it is full fine-tuning."""

    rank: int = Field(16, gt=0)
    """The LoRA rank of each adapter (PEFT's `r`)."""
    alpha: float | None = Field(None, gt=0)
    """LoRA's alpha: the update is scaled by alpha / rank. Left out, it is twice the rank."""
    targets: Names | None = Field(None, min_length=1)
    """The linear layers to adapt (PEFT's `target_modules`), by their names or the last parts of those: `q_proj`,
    `attn.c_proj`, `*_proj`. Left out, it is every linear layer but the head. A head that is tied to the embeddings
    cannot be a target.
    """
    dropout: float = Field(0.0, ge=0, lt=1)
    """LoRA dropout: the dropout rate on the adapter's input."""
    rank_stabilized: bool = False
    """Rank-stabilized LoRA (rsLoRA): scale by alpha / sqrt(rank) instead."""
    train_modules: Names = ()
    """Modules to train in full (PEFT's `modules_to_save`), with the weights that are tied to them. They are not
    quantized or adapted.
    """
    train_tokens: _TokenIds = ()
    """The ids of tokens whose rows of the embeddings and of the head train (PEFT's `trainable_token_indices`). The
    other rows stay frozen.
    """

    @property
    def effective_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        """alpha / rank, or alpha / sqrt(rank) (Kalajdzievski, 2023, arXiv:2312.03732)."""
        divisor = math.sqrt(self.rank) if self.rank_stabilized else self.rank
        return self.effective_alpha / divisor
