"""The short convolution, and LFM2's gated one, which takes the place of attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.linear import LayerAxes
from meshwright_layers.jax import Dense, Part, Stacked
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens
from meshwright_layers.models.jax.tables import abstract_parameter
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.options import KernelOptions

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig


class ShortConvolution(nnx.Module):
    """A causal, depthwise convolution, stored as PyTorch's Conv1d is. Its cache has the last inputs."""

    def __init__(self, channels: int, size: int, layers: Stacked, *, bias: bool, activation: str | None) -> None:
        self.channels = channels
        self.size = size
        self.activation = activation
        self.kernels = KernelOptions()
        self.weight = abstract_parameter(*layers.stack, channels, 1, size)
        self.bias = nnx.data(abstract_parameter(*layers.stack, channels) if bias else None)

    def used_ops(self) -> tuple[str, ...]:
        return ("short_convolution",)

    def new_cache(self, empty: KVCache) -> dict[str, Array]:
        return {"inputs": jnp.zeros((empty.layers, len(empty.sizes), self.size - 1, self.channels), jnp.float32)}

    def __call__(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        if state.cache is None:
            return self._convolve(x, tokens.segment_ids)
        assert tokens.counts is not None
        cached = state.cache["inputs"]
        inputs = jnp.concatenate([cached[state.index].astype(x.dtype), x], axis=1)
        last_real = tokens.counts[:, None] + jnp.arange(self.size - 1)
        kept = jnp.take_along_axis(inputs, last_real[..., None], axis=1)
        state.cache = state.cache | {"inputs": cached.at[state.index].set(kept.astype(cached.dtype))}
        return self._convolve(inputs, None)[:, self.size - 1 :]

    def _convolve(self, x: Array, segment_ids: Array | None) -> Any:
        bias = None if self.bias is None else self.bias[...]
        options: Any = {"activation": self.activation, "implementation": self.kernels.short_convolution}
        return ops.short_convolution(x, self.weight[:, 0], bias, segment_ids=segment_ids, **options)


@dataclass(frozen=True, kw_only=True)
class ConvolutionConfig(PartConfig):
    """A short convolution between two gates, in place of attention, as in LFM2.

    Attributes:
        names: As in `PartConfig`. The modules are `gates`, `convolution` and `o`.
        size: How many tokens the convolution sees.
        bias: Whether it and the linear layers have biases.
    """

    NAMES: ClassVar[Mapping[str, str]] = {"gates": "conv.in_proj", "convolution": "conv.conv", "o": "conv.out_proj"}
    size: int
    bias: bool = False

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        return GatedConvolution(self, model.width, layers)


class GatedConvolution(Part):
    def __init__(self, config: ConvolutionConfig, width: int, layers: Stacked) -> None:
        self.gates = Dense(width, 3 * width, use_bias=config.bias, rngs=layers)
        self.convolution = ShortConvolution(width, config.size, layers, bias=config.bias, activation=None)
        self.o = Dense(width, width, use_bias=config.bias, rngs=layers)

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"gates": ("mlp", None), "o": (None, "mlp")})

    def new_cache(self, empty: KVCache, dtype: Any) -> dict[str, Array]:
        return self.convolution.new_cache(empty)

    def forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        input_gate, output_gate, x = jnp.split(self.project(self.gates, x), 3, axis=-1)
        return self.project(self.o, output_gate * self.convolution(input_gate * x, tokens, state))
