"""A decoder's layer: attention or another way to mix tokens, and an MLP, each added to the residual stream."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from jax import Array

from meshwright_layers.jax import Dropout, Part, Stacked, shard_by_token
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens, prefixed

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig

# For each placement of the norms, their paths and what checkpoints usually call them.
_NORMS = {
    "input": {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    "output": {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"},
}
_NORMS["both"] = _NORMS["output"] | {"attention_norm": "input_layernorm", "mlp_norm": "pre_feedforward_layernorm"}


@dataclass(frozen=True, kw_only=True)
class LayerConfig(PartConfig):
    """One layer of the decoder.

    Attributes:
        names: As in `PartConfig`. The norms are `attention_norm`, `mlp_norm`, `attention_output_norm` and
            `mlp_output_norm`.
        attention: What mixes the tokens: an `AttentionConfig`, a `DeltaNetConfig` or a `ConvolutionConfig`.
        mlp: An `MLPConfig` or an `ExpertsConfig`.
        norms: Whether each branch has a norm on its "input", on its "output", or on "both".
        residual_scale: What multiplies each branch's output.
        dropout: The dropout rate on each branch's output. None if the family has no such dropout.
        group: Layers share a stack only if this is equal too.
    """

    attention: PartConfig
    mlp: PartConfig
    norms: Literal["input", "output", "both"] = "input"
    residual_scale: float = 1.0
    dropout: float | None = None
    group: int = 0

    @property
    def experts_per_token(self) -> int:
        """How many experts a token is routed to. 0 if there are none."""
        return getattr(self.mlp, "per_token", 0)

    def all_names(self) -> dict[str, str]:
        parts = prefixed("attention", self.attention.all_names()) | prefixed("mlp", self.mlp.all_names())
        return _NORMS[self.norms] | parts | super().all_names()

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        return Layer(self, model, layers)


class Layer(Part):
    def __init__(self, config: LayerConfig, model: "DecoderConfig", layers: Stacked) -> None:
        self.config = config
        self.attention = config.attention.build(model, layers)
        self.mlp = config.mlp.build(model, layers)
        for path in _NORMS[config.norms]:
            setattr(self, path, model.new_norm(layers))
        self.dropout = Dropout(config.dropout or 0.0, "dropout", layers)
        self.dropout.is_fixed = config.dropout is None

    def forward(self, x: Array, tokens: Tokens, state: LayerState, own_input: Array | None) -> Array:
        """The next residual stream. `own_input` is this layer's part of the model's `layer_inputs`, if it has any."""
        x = self._add_branch("attention", x, self.attention(self._norm("attention_norm", x), tokens, state))
        return self._add_branch("mlp", x, self.feed_forward(x, tokens, state))

    def feed_forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        return self.mlp(self._norm("mlp_norm", x), tokens, state)

    def _norm(self, path: str, x: Array) -> Any:
        return getattr(self, path)(x) if path in _NORMS[self.config.norms] else x

    def _add_branch(self, name: str, x: Array, branch: Array) -> Array:
        branch = self.dropout(self._norm(f"{name}_output_norm", branch)).astype(x.dtype)
        if self.config.residual_scale != 1:
            branch = branch * self.config.residual_scale
        added: Array = shard_by_token(x + branch)
        return added
