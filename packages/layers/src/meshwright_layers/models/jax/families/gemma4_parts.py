"""The parts that only Gemma 4 has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshwright import ops
from meshwright.arrays import widen
from meshwright.linear import LayerAxes
from meshwright.modules.jax import Frozen
from meshwright_layers.jax import Dense, Part, Stacked
from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens, activation_of
from meshwright_layers.models.jax.parts.experts import ExpertsConfig, SparseMLP
from meshwright_layers.models.jax.parts.layer import Layer, LayerConfig
from meshwright_layers.models.jax.tables import Embedding, abstract_parameter
from meshwright_layers.options import KernelOptions


@dataclass(frozen=True, kw_only=True)
class LayerInputsConfig(PartConfig):
    """Per-layer embeddings: a second table of so many tokens, with `width` features for each layer."""

    NAMES: ClassVar[Mapping[str, str]] = {
        "embed": "embed_tokens_per_layer",
        "projection": "per_layer_model_projection",
        "norm": "per_layer_projection_norm",
    }
    vocab: int
    width: int

    def build(self, model: DecoderConfig, layers: Stacked) -> Any:
        return _LayerInputs(self, model, layers)


class _LayerInputs(Part):
    def __init__(self, config: LayerInputsConfig, model: DecoderConfig, unstacked: Stacked) -> None:
        self.width = config.width
        self.padding_id = model.padding_id
        self.embed = Embedding(config.vocab, model.depth * config.width)
        self.projection = Dense(model.width, model.depth * config.width, use_bias=False, rngs=unstacked)
        self.norm = model.new_norm(unstacked, config.width)

    def forward(self, input_ids: Array, x: Array) -> Any:
        by_layer = (*input_ids.shape, -1, self.width)
        embedded = self.embed(input_ids, self.padding_id).reshape(by_layer) * self.width**0.5
        projected = self.project(self.projection, x).reshape(by_layer) * x.shape[-1] ** -0.5
        return (self.norm(projected) + embedded) * 2**-0.5


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerConfig(LayerConfig):
    """A layer that gates in its own input of `input_width` features, and may have experts beside its MLP."""

    NAMES: ClassVar[Mapping[str, str]] = {
        "scalar": "layer_scalar",
        "input_gate": "per_layer_input_gate",
        "input_projection": "per_layer_projection",
        "input_norm": "post_per_layer_input_norm",
        "dense_output_norm": "post_feedforward_layernorm_1",
        "sparse_norm": "pre_feedforward_layernorm_2",
        "sparse_output_norm": "post_feedforward_layernorm_2",
        "sparse.router.projection": "router.proj",
        "sparse.router.input_scale": "router.scale",
        "sparse.router.expert_scale": "router.per_expert_scale",
        "sparse.experts.gate_up_proj.weight": "experts.gate_up_proj",
        "sparse.experts.down_proj.weight": "experts.down_proj",
    }
    input_width: int
    activation: str
    experts: ExpertsConfig | None

    @property
    def experts_per_token(self) -> int:
        return 0 if self.experts is None else self.experts.per_token

    def build(self, model: DecoderConfig, layers: Stacked) -> Any:
        return _Gemma4Layer(self, model, layers)


class _Gemma4Layer(Layer):
    def __init__(self, config: Gemma4LayerConfig, model: DecoderConfig, layers: Stacked) -> None:
        super().__init__(config, model, layers)
        self.activation = activation_of(config.activation)
        self.has_experts = config.experts is not None
        self.kernels = KernelOptions()
        self.scalar: Any = Frozen(jax.ShapeDtypeStruct((*layers.stack, 1), jnp.float32))
        if config.input_width:
            self.input_gate = Dense(model.width, config.input_width, use_bias=False, rngs=layers)
            self.input_projection = Dense(config.input_width, model.width, use_bias=False, rngs=layers)
            self.input_norm = model.new_norm(layers)
        if config.experts is not None:
            self.dense_output_norm = model.new_norm(layers)
            self.sparse_norm = model.new_norm(layers)
            self.sparse = _SparseMLP(config.experts, model, layers)
            self.sparse_output_norm = model.new_norm(layers)

    def used_ops(self) -> tuple[str, ...]:
        return ("gated_activation",)

    def initial_value(self, name: str, random: np.random.Generator) -> float:
        return 1.0

    def forward(self, x: Array, tokens: Tokens, state: LayerState, own_input: Array | None) -> Any:
        x = super().forward(x, tokens, state, own_input)
        if own_input is not None:
            gate = self.project(self.input_gate, x)
            options: Any = {"activation": self.activation, "implementation": self.kernels.gated_activation}
            gated = ops.gated_activation(gate, own_input.astype(gate.dtype), **options)
            x = x + self.input_norm(self.project(self.input_projection, gated)).astype(x.dtype)
        return self.as_residual((x * self.scalar[...]).astype(x.dtype))

    def feed_forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        dense = super().feed_forward(x, tokens, state)
        if not self.has_experts:
            return dense
        router = self.sparse.router
        chosen, weights = self.sparse.route(router(x), tokens, state)
        sparse = self.sparse.mix(self.sparse_norm(x), chosen, weights * router.expert_scale[...][chosen])
        return self.dense_output_norm(dense) + self.sparse_output_norm(sparse)


class _SparseMLP(SparseMLP):
    def new_router(self, model: DecoderConfig, layers: Stacked) -> Any:
        return _Router(self.config.count, model, layers)


class _Router(Part):
    """It reads the residual stream itself. Its projection is a linear layer, as in transformers."""

    def __init__(self, experts: int, model: DecoderConfig, layers: Stacked) -> None:
        self.eps = model.eps
        self.kernels = KernelOptions()
        self.input_scale = abstract_parameter(*layers.stack, model.width)
        self.projection = Dense(model.width, experts, use_bias=False, rngs=layers)
        self.expert_scale = abstract_parameter(*layers.stack, experts)

    def used_ops(self) -> tuple[str, ...]:
        return ("norm",)

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"projection": (None, None)})

    def initial_value(self, name: str, random: np.random.Generator) -> float:
        return 1.0

    def forward(self, x: Array) -> Any:
        normed = ops.norm(x, self.input_scale[...], eps=self.eps, implementation=self.kernels.norm)
        return widen(self.project(self.projection, normed * x.shape[-1] ** -0.5))
