"""gpt-oss: attention with sinks, and fused experts with biases and a clamped gate."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from meshwright.arrays import widen
from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts.experts import ExpertsConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig


@dataclass(frozen=True)
class _ClampedGating:
    """The gate's and the up projection's features alternate."""

    sharpness: float
    limit: float

    def __call__(self, gate_up: Array) -> Any:
        gate = jnp.minimum(widen(gate_up[..., ::2]), self.limit)
        up = jnp.clip(widen(gate_up[..., 1::2]), -self.limit, self.limit)
        return ((up + 1) * gate * jax.nn.sigmoid(self.sharpness * gate)).astype(gate_up.dtype)


def read(config: Any) -> DecoderConfig:
    experts = ExpertsConfig(
        names={"router": "mlp.router"},
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        fused=True,
        gating=_ClampedGating(getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit),
        transposed=True,
        bias=True,
    )

    def layer(number: int) -> LayerConfig:
        return LayerConfig(
            attention=llama_attention(config, number, bias=config.attention_bias, sinks=True), mlp=experts
        )

    return like_llama(config, layer)
