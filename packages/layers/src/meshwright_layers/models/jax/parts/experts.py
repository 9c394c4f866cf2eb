"""The mixture of experts (MoE)."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.arrays.jax import wide_einsum
from meshwright.experts import GROUPED_KERNEL, add_group_bias, mix_experts, routing_totals
from meshwright.linear import LayerAxes, LinearLayout, dense_layout
from meshwright.modules.jax import parameters
from meshwright_layers.jax import Dense, Part, Stacked, shard_by_token
from meshwright_layers.models.jax.parts import LayerState, PartConfig, Tokens, activation_of, prefixed
from meshwright_layers.models.jax.parts.mlp import MLPConfig
from meshwright_layers.models.jax.tables import Table, abstract_parameter
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.options import KernelOptions

if TYPE_CHECKING:
    from meshwright_layers.models.jax.config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(PartConfig):
    """A mixture of experts with top-k routing, in place of the MLP.

    Attributes:
        names: As in `PartConfig`. The modules are `router`, `experts.gate`, `experts.up` and `experts.down`, and {}
            stands for an expert's number.
        count: The number of experts.
        per_token: How many of them each token is routed to.
        width: The intermediate size of each.
        activation: Their activation, as transformers names it.
        normalize: Whether the weights of a token's experts are scaled to sum to 1.
        fused: Whether the checkpoint has two tensors for all experts, `gate_up_proj` and `down_proj`.
        gating: With `fused`: from the first one's output to the second one's input. It must be hashable. By default,
            the activation of the first half times the second half.
        transposed: With `fused`: whether those are (experts, in, out).
        bias: With `fused`: whether they and the router have biases.
        shared: An MLP that every token passes too, behind a sigmoid gate.
    """

    NAMES: ClassVar[Mapping[str, str]] = {
        "router": "mlp.gate",
        "shared_gate": "mlp.shared_expert_gate",
        **{f"experts.{name}": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
        **{f"experts.{name}_proj.weight": f"mlp.experts.{name}_proj" for name in ("gate_up", "down")},
        **{f"experts.{name}_proj.bias": f"mlp.experts.{name}_proj_bias" for name in ("gate_up", "down")},
    }
    count: int
    per_token: int
    width: int
    activation: str = "silu"
    normalize: bool = True
    fused: bool = False
    gating: Callable[[Array], Array] | None = None
    transposed: bool = False
    bias: bool = False
    shared: MLPConfig | None = None

    def all_names(self) -> dict[str, str]:
        return super().all_names() | (prefixed("shared", self.shared.all_names()) if self.shared else {})

    def build(self, model: "DecoderConfig", layers: Stacked) -> Any:
        return SparseMLP(self, model, layers)


class GroupedDense(Part):
    """One linear layer for each expert. The experts are the last of its leading axes."""

    def __init__(self, in_features: int, out_features: int, config: ExpertsConfig, layers: Stacked) -> None:
        self.transposed = config.transposed
        self.dtype: Any = None
        shape = (in_features, out_features) if config.transposed else (out_features, in_features)
        self.weight = abstract_parameter(*layers.stack, config.count, *shape)
        self.bias = nnx.data(abstract_parameter(*layers.stack, config.count, out_features) if config.bias else None)

    def linear_layout(self) -> LinearLayout:
        layout = dense_layout(tuple(self.weight.shape), bias=self.bias is not None, transposed=self.transposed)
        return replace(layout, grouped=True)

    def forward(self, x: Array, sizes: Array) -> Any:
        weight = self.weight[...].mT if self.transposed else self.weight[...]
        y = ops.grouped_matmul(self.cast_for_matmul(x), weight, sizes, implementation=GROUPED_KERNEL.get(self))
        return add_group_bias(y, self.value(self.bias), sizes)


class Experts(Part):
    """The experts' gated MLPs, as grouped matmuls."""

    def __init__(self, config: ExpertsConfig, features: int, layers: Stacked) -> None:
        self.config = config
        self.activation = activation_of(config.activation)
        self.kernels = KernelOptions()
        self.dtype: Any = None
        *ups, down = self.expert_layers()
        for name in ups:
            setattr(self, name, GroupedDense(features, 2 * config.width // len(ups), config, layers))
        setattr(self, down, GroupedDense(config.width, features, config, layers))

    def used_ops(self) -> tuple[str, ...]:
        return () if self.config.gating else ("gated_activation",)

    def expert_layers(self) -> tuple[str, ...]:
        return ("gate_up_proj", "down_proj") if self.config.fused else ("gate", "up", "down")

    def forward(self, x: Array, chosen: Array, weights: Array) -> Any:
        *ups, down = (getattr(self, name) for name in self.expert_layers())

        def experts(tokens: Array, sizes: Array) -> Any:
            hidden = self._gated([self.project(layer, tokens, sizes) for layer in ups])
            return self.project(down, hidden, sizes)

        # The layer may be quantized or adapted, but each of its parameters has this device's experts first.
        any_parameter = next(iter(parameters(down).values()))
        return mix_experts(jnp.asarray(x, self.dtype), chosen, weights, any_parameter.value.shape[0], experts)

    def _gated(self, outputs: list[Array]) -> Any:
        if self.config.gating is not None:
            return self.config.gating(*outputs)
        gate, up = jnp.split(outputs[0], 2, axis=-1) if self.config.fused else outputs
        return ops.gated_activation(gate, up, activation=self.activation, implementation=self.kernels.gated_activation)


class SparseMLP(Part):
    """A router and its experts. The router is no linear layer, so it is never quantized."""

    def __init__(self, config: ExpertsConfig, model: "DecoderConfig", layers: Stacked) -> None:
        self.config = config
        self.chunk: int | None = None
        self.router = self.new_router(model, layers)
        self.experts = Experts(config, model.width, layers)
        if config.shared is not None:
            self.shared = config.shared.build(model, layers)
            self.shared_gate = Dense(model.width, 1, use_bias=False, rngs=layers)

    def new_router(self, model: "DecoderConfig", layers: Stacked) -> Any:
        return _Router(self.config, model.width, layers)

    def used_ops(self) -> tuple[str, ...]:
        return ("model.mlp_chunk",)

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"shared_gate": (None, None)} if self.config.shared else {})

    def forward(self, x: Array, tokens: Tokens, state: LayerState) -> Any:
        chosen, weights = self.route(self.router(x, self.experts.dtype), tokens, state)
        y = self.mix(x, chosen, weights)
        if self.config.shared is None:
            return y
        return y + jax.nn.sigmoid(self.project(self.shared_gate, x)) * self.shared(x, tokens, state)

    def route(self, logits: Array, tokens: Tokens, state: LayerState) -> tuple[Array, Array]:
        """Each token's experts and their weights."""
        probabilities = jax.nn.softmax(shard_by_token(logits))
        weights, chosen = jax.lax.top_k(probabilities, self.config.per_token)
        if tokens.counted is not None:
            state.routing_totals = routing_totals(probabilities, chosen, tokens.counted)
        if self.config.normalize:
            weights = weights / weights.sum(-1, keepdims=True)
        return chosen, weights

    def mix(self, x: Array, chosen: Array, weights: Array) -> Any:
        return by_tokens(operator.call, self.chunk, self.experts, x, chosen, weights)


class _Router(Table):
    def __init__(self, config: ExpertsConfig, width: int, layers: Stacked) -> None:
        super().__init__(config.count, width, layers.stack)
        self.bias = nnx.data(abstract_parameter(*layers.stack, config.count) if config.bias else None)

    def __call__(self, x: Array, dtype: Any) -> Any:
        logits = wide_einsum("...i,ei->...e", jnp.asarray(x, dtype), jnp.asarray(self.weight[...], dtype))
        return logits if self.bias is None else logits + self.bias[...]
