"""LFM2: gated short convolutions between attention layers."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts.convolution import ConvolutionConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig

_NORM_NAMES = {"attention_norm": "operator_norm", "mlp_norm": "ffn_norm"}
_ATTENTION_NAMES = {"o": "self_attn.out_proj", "q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"}
_MLP_NAMES = {"gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2"}


def read(config: Any) -> DecoderConfig:
    attention = llama_attention(config, names=_ATTENTION_NAMES, qk_norm="head", dropout=None)
    convolution = ConvolutionConfig(size=config.conv_L_cache, bias=config.conv_bias)
    mlp = MLPConfig(names=_MLP_NAMES, width=_mlp_width(config), activation="silu")

    def layer(number: int) -> LayerConfig:
        mixer = convolution if config.layer_types[number] == "conv" else attention
        return LayerConfig(names=_NORM_NAMES, attention=mixer, mlp=mlp)

    return like_llama(config, layer, eps=config.norm_eps, names={"norm": "embedding_norm"})


def _mlp_width(config: Any) -> int:
    width: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return width
    width = int(2 * width / 3)
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    return width + int(-width % config.block_multiple_of)
