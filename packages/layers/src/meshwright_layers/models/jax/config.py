"""What every model family is translated into: the JAX decoder's own config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import mode
from typing import Any, Literal

from meshwright_layers.jax import LayerNorm, Stacked
from meshwright_layers.models.jax.parts import PartConfig
from meshwright_layers.models.jax.parts.attention import AttentionConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The JAX decoder's architecture.

    Attributes:
        model_type: The family, as transformers names it.
        vocab: The vocabulary size.
        width: The hidden size: the features of the residual stream.
        layers: Each layer's config. Equal ones are stacked and scanned.
        eps: The norms' epsilon.
        tied: Whether the head is the embedding table.
        initial_std: The standard deviation of random init.
        norm: "layernorm" or "rmsnorm".
        zero_centered: Whether the norms multiply by `1 + weight`.
        prefix: What the checkpoint's names begin with, but for the head's.
        names: After that, the names of `embed`, `positions`, `norm` and `layers`, where they are not Llama's. In the
            last, {} stands for a layer's number.
        embedding_scale: What multiplies the embeddings.
        embedding_dropout: The dropout rate on the embeddings. None if the family has no such dropout.
        learned_positions: The rows of a table of position embeddings.
        layer_inputs: A part that takes the token ids and their embeddings, and gives each layer an input of its own,
            as (batch, length, layers, features).
        logit_scale: What multiplies the logits.
        logit_softcap: The soft cap on the logits.
        padding_id: A token whose embedding starts at zero, and gets no gradient as an input.
        transposed: Whether the checkpoint stores the layers' matrices as (in, out).
        stages: Over how many devices a pipeline splits the layers. A family leaves it at 1.
    """

    model_type: str
    vocab: int
    width: int
    layers: tuple[LayerConfig, ...]
    eps: float
    tied: bool
    initial_std: float
    norm: Literal["layernorm", "rmsnorm"] = "rmsnorm"
    zero_centered: bool = False
    prefix: str = "model"
    names: Mapping[str, str] = field(default_factory=dict, hash=False)
    embedding_scale: float | None = None
    embedding_dropout: float | None = None
    learned_positions: int | None = None
    layer_inputs: PartConfig | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    padding_id: int | None = None
    transposed: bool = False
    stages: int = 1

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def attentions(self) -> list[AttentionConfig]:
        """The attention of those layers that have it."""
        return [layer.attention for layer in self.layers if isinstance(layer.attention, AttentionConfig)]

    @property
    def experts_per_token(self) -> int:
        """How many experts a token is routed to. 0 if there are none."""
        return max(layer.experts_per_token for layer in self.layers)

    @property
    def heads(self) -> int:
        """The query heads of the commonest attention, with which the memory planner counts."""
        return self._commonest("heads")

    @property
    def kv_heads(self) -> int:
        """Its key and value heads."""
        return self._commonest("kv_heads")

    @property
    def head_dim(self) -> int:
        """The features of each of its heads."""
        return self._commonest("head_dim")

    def _commonest(self, name: str) -> int:
        return int(mode([getattr(attention, name) for attention in self.attentions] or [0]))

    def new_norm(self, layers: Stacked, features: int | None = None) -> Any:
        """Make one of the model's norms.

        Args:
            layers: As a part's `build` is given it.
            features: The size of its last axis. By default, the model's width.
        """
        options: Any = {"norm": self.norm, "eps": self.eps, "zero_centered": self.zero_centered}
        return LayerNorm(features or self.width, **options, rngs=layers)
