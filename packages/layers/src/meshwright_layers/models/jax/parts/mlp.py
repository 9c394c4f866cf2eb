"""The dense MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from meshwright import ops
from meshwright.linear import LayerAxes
from meshwright_layers.jax import Dense, LayerNormMLP, Part, Stacked
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens, activation_of
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.options import KernelOptions

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class MLPConfig(PartConfig):
    """A dense MLP.

    Attributes:
        names: As in `PartConfig`. The modules are `gate` and `up` or else `gate_up`, and `down`.
        width: The intermediate size.
        activation: The activation, as transformers names it.
        gated: Whether it has a gate, as SwiGLU does.
        fused: Whether one linear layer gives the gate and then the up projection.
        bias: Whether its layers have biases.
    """

    NAMES: ClassVar[Mapping[str, str]] = {name: f"mlp.{name}_proj" for name in ("gate", "up", "gate_up", "down")}
    width: int
    activation: str
    gated: bool = True
    fused: bool = False
    bias: bool = False

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        if self.fused:
            return FusedMLP(self, model.width, layers)
        activation = activation_of(self.activation)
        activations = (activation, "linear") if self.gated else (activation,)
        mlp = MLP(model.width, self.width, activations=activations, norm=None, use_bias=self.bias, rngs=layers)
        mlp.dropout.is_fixed = True  # `model.dropout` is the rate of the dropout that a family has, and adds none.
        return mlp


class MLP(LayerNormMLP):
    def forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:  # type: ignore[override]
        return super().forward(x)


class FusedMLP(Part):
    def __init__(self, config: MLPConfig, features: int, layers: Stacked) -> None:
        self.activation = activation_of(config.activation)
        self.kernels = KernelOptions()
        self.chunk: int | None = None
        self.gate_up = Dense(features, 2 * config.width, use_bias=config.bias, rngs=layers)
        self.down = Dense(config.width, features, use_bias=config.bias, rngs=layers)

    def used_ops(self) -> tuple[str, ...]:
        return "gated_activation", "model.mlp_chunk"

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"gate_up": ("mlp", None), "down": (None, "mlp")})

    def forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        return by_tokens(FusedMLP._feed_forward, self.chunk, self, x)

    def _feed_forward(self, x: Array) -> Any:
        gate, up = jnp.split(self.project(self.gate_up, x), 2, axis=-1)
        kernel = self.kernels.gated_activation
        return self.project(
            self.down, ops.gated_activation(gate, up, activation=self.activation, implementation=kernel)
        )
