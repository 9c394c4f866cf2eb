"""Gated DeltaNet (Yang et al., 2024, arXiv:2412.06464), a linear attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshwright import ops
from meshwright.arrays import widen
from meshwright.linear import LayerAxes
from meshwright_layers.jax import Dense, LayerNorm, Part, Stacked
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens
from meshwright_layers.models.jax.parts.convolution import ShortConvolution
from meshwright_layers.models.jax.tables import abstract_parameter
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.options import KernelOptions

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(PartConfig):
    """Gated DeltaNet, in place of attention, as in Qwen3.5.

    Attributes:
        names: As in `PartConfig`. The linear layers are `qkv`, `gate`, `beta`, `decay` and `o`.
        key_heads: The number of query and key heads.
        heads: The number of value heads.
        key_dim: The features of a query or key head.
        value_dim: The features of a value head.
        convolution_size: How many tokens the short convolution sees.
    """

    NAMES: ClassVar[Mapping[str, str]] = {
        "qkv": "linear_attn.in_proj_qkv",
        "gate": "linear_attn.in_proj_z",
        "beta": "linear_attn.in_proj_b",
        "decay": "linear_attn.in_proj_a",
        "decay_bias": "linear_attn.dt_bias",
        "log_decay_rate": "linear_attn.A_log",
        "convolution": "linear_attn.conv1d",
        "norm": "linear_attn.norm",
        "o": "linear_attn.out_proj",
    }
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    convolution_size: int

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        return DeltaNet(self, model, layers)


class DeltaNet(Part):
    def __init__(self, config: DeltaNetConfig, model: "DecoderConfig", layers: Stacked) -> None:
        self.config = config
        self.kernels = KernelOptions()
        value_width = config.heads * config.value_dim
        channels = 2 * config.key_heads * config.key_dim + value_width
        self.qkv = Dense(model.width, channels, use_bias=False, rngs=layers)
        self.gate = Dense(model.width, value_width, use_bias=False, rngs=layers)
        self.beta = Dense(model.width, config.heads, use_bias=False, rngs=layers)
        self.decay = Dense(model.width, config.heads, use_bias=False, rngs=layers)
        self.decay_bias = abstract_parameter(*layers.stack, config.heads)
        self.log_decay_rate = abstract_parameter(*layers.stack, config.heads)
        self.convolution = ShortConvolution(channels, config.convolution_size, layers, bias=False, activation="silu")
        self.norm = LayerNorm(config.value_dim, norm="rmsnorm", eps=model.eps, rngs=layers)
        self.o = Dense(value_width, model.width, use_bias=False, rngs=layers)

    def used_ops(self) -> tuple[str, ...]:
        return "gated_delta_rule", "gated_activation"

    def layer_axes(self) -> LayerAxes:
        by_head = {"qkv": ("heads", None), "gate": ("heads", None), "o": (None, "heads")}
        heads = (self.config.heads, self.config.key_heads)
        return LayerAxes({**by_head, "beta": (None, None), "decay": (None, None)}, heads=heads)

    def initial_value(self, name: str, random: np.random.Generator) -> Any:
        return 1.0 if name == "decay_bias" else np.log(random.uniform(0.01, 16, self.config.heads).astype(np.float32))

    def new_cache(self, empty: KVCache, dtype: Any) -> dict[str, Array]:
        config = self.config
        shape = (empty.layers, len(empty.sizes), config.heads, config.key_dim, config.value_dim)
        return self.convolution.new_cache(empty) | {"states": jnp.zeros(shape, jnp.float32)}

    def forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        config = self.config
        qkv, gate, beta, decay = self.project_all([self.qkv, self.gate, self.beta, self.decay], x)
        key_width = config.key_heads * config.key_dim
        q, k, v = jnp.split(self.convolution(qkv, tokens, state), [key_width, 2 * key_width], axis=-1)
        q = q.reshape(*x.shape[:2], config.key_heads, config.key_dim)
        k = k.reshape(q.shape)
        v = v.reshape(*x.shape[:2], config.heads, config.value_dim)
        step = jax.nn.softplus(widen(decay) + self.decay_bias[...])
        log_decay = -jnp.exp(widen(self.log_decay_rate[...])) * step
        mixed = self.norm(self._delta_rule(q, k, v, log_decay, jax.nn.sigmoid(widen(beta)), tokens, state))
        gated = ops.gated_activation(gate, mixed.reshape(gate.shape), implementation=self.kernels.gated_activation)
        return self.project(self.o, gated)

    def _delta_rule(
        self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, tokens: Tokens, state: LayerState
    ) -> Any:
        options: Any = {"normalize": True, "implementation": self.kernels.gated_delta_rule}
        if state.cache is None:
            return ops.gated_delta_rule(q, k, v, log_decay, beta, segment_ids=tokens.segment_ids, **options)
        assert tokens.counts is not None
        # Padding neither decays the state nor writes to it.
        is_real = (jnp.arange(q.shape[1]) < tokens.counts[:, None])[..., None]
        log_decay = jnp.where(is_real, log_decay, 0)
        beta = jnp.where(is_real, beta, 0)
        states = state.cache["states"]
        options |= {"initial_state": states[state.index], "return_state": True}
        mixed, final = ops.gated_delta_rule(q, k, v, log_decay, beta, **options)
        state.cache = state.cache | {"states": states.at[state.index].set(final.astype(states.dtype))}
        return mixed
