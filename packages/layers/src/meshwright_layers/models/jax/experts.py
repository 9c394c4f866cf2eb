"""The decoder's mixture of experts, as in Mixtral."""

import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.arrays.jax import wide_einsum
from meshwright.experts import GROUPED_KERNEL, mix_experts, routing_totals
from meshwright.linear import LinearLayout
from meshwright.modules.jax import parameters
from meshwright_layers.jax import Dense, Part, Stacked, shard_by_token
from meshwright_layers.models.jax.families import DecoderConfig
from meshwright_layers.models.jax.tables import Table
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.options import KernelOptions


class GroupedDense(Dense):
    """One linear layer for each expert. The experts are the last of its leading axes."""

    def linear_layout(self) -> LinearLayout:
        return replace(super().linear_layout(), grouped=True)

    def forward(self, x: Array, *sizes: Array) -> Any:
        x = self.cast_for_matmul(x)
        return ops.grouped_matmul(x, self.weight[...], *sizes, implementation=GROUPED_KERNEL.get(self))


class Experts(Part):
    """The experts' gated MLPs, as three grouped matmuls."""

    def __init__(self, config: DecoderConfig, layers: Stacked) -> None:
        self.activation = config.activation
        self.kernels = KernelOptions()
        self.dtype: Any = None
        options: Any = {"use_bias": False, "rngs": replace(layers, stack=(*layers.stack, config.experts))}
        self.gate = GroupedDense(config.width, config.mlp_width, **options)
        self.up = GroupedDense(config.width, config.mlp_width, **options)
        self.down = GroupedDense(config.mlp_width, config.width, **options)

    def expert_layers(self) -> tuple[str, str, str]:
        return "gate", "up", "down"

    def forward(self, x: Array, chosen: Array, weights: Array) -> Any:
        def experts(tokens: Array, sizes: Array) -> Any:
            gate = self.project(self.gate, tokens, sizes)
            up = self.project(self.up, tokens, sizes)
            kernel = self.kernels.gated_activation
            hidden = ops.gated_activation(gate, up, activation=self.activation, implementation=kernel)
            return self.project(self.down, hidden, sizes)

        # The layer may be quantized or adapted, but each of its parameters has this device's experts first.
        any_parameter = next(iter(parameters(self.gate).values()))
        return mix_experts(jnp.asarray(x, self.dtype), chosen, weights, any_parameter.value.shape[0], experts)


class SparseMLP(nnx.Module):
    """A mixture of experts with top-k routing. The router is no linear layer, so it is never quantized."""

    def __init__(self, config: DecoderConfig, layers: Stacked, norm: nnx.Module) -> None:
        self.top_k = config.experts_per_token
        self.norm = norm
        self.chunk: int | None = None
        self.router = Table(config.experts, config.width, layers.stack)
        self.experts = Experts(config, layers)

    def __call__(self, x: Array, counted: Array | None) -> tuple[Array, Array, Array | None]:
        """The output, the normalized input, and for the balance loss the router's totals over the `counted` tokens."""
        x = self.norm(x)
        dtype = self.experts.dtype
        logits = wide_einsum("...i,ei->...e", jnp.asarray(x, dtype), jnp.asarray(self.router.weight[...], dtype))
        probabilities = jax.nn.softmax(shard_by_token(logits))
        weights, chosen = jax.lax.top_k(probabilities, self.top_k)
        totals = None if counted is None else routing_totals(probabilities, chosen, counted)
        weights = weights / weights.sum(-1, keepdims=True)
        y = by_tokens(operator.call, self.chunk, self.experts, x, chosen, weights)
        return y, x, totals
