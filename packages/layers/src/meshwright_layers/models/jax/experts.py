"""The decoder's mixture of experts, as in Mixtral."""

import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.arrays.jax import contract
from meshwright.experts import GROUPED_KERNEL, mix, routing_totals
from meshwright.linear import LinearLayout
from meshwright.modules.jax import parameters
from meshwright_layers.jax import Dense, Part, Stacked, by_token
from meshwright_layers.models.jax.families import DecoderConfig
from meshwright_layers.models.jax.tables import Table
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.options import KernelOptions


class GroupedDense(Dense):
    """A stack of experts, on the last axis of its stack."""

    def linear_layout(self) -> LinearLayout:
        return replace(super().linear_layout(), grouped=True)

    def forward(self, x: Array, *sizes: Array) -> Any:
        return ops.grouped_matmul(
            self.for_product(x), self.weight[...], *sizes, implementation=GROUPED_KERNEL.get(self)
        )


class Experts(Part):
    def __init__(self, config: DecoderConfig, layers: Stacked) -> None:
        self.activation = config.activation
        self.kernels = KernelOptions()
        self.dtype: Any = None
        options: Any = {"use_bias": False, "rngs": replace(layers, stack=(*layers.stack, config.experts))}
        self.gate, self.up = (GroupedDense(config.width, config.mlp_width, **options) for _ in range(2))
        self.down = GroupedDense(config.mlp_width, config.width, **options)

    def expert_layers(self) -> tuple[str, str, str]:
        return "gate", "up", "down"

    def forward(self, x: Array, chosen: Array, weights: Array) -> Any:
        def experts(rows: Array, sizes: Array) -> Any:
            gate, up = (self.project(layer, rows, sizes) for layer in (self.gate, self.up))
            kernel = self.kernels.gated_activation
            hidden = ops.gated_activation(gate, up, activation=self.activation, implementation=kernel)
            return self.project(self.down, hidden, sizes)

        count = next(iter(parameters(self.gate).values())).value.shape[0]
        return mix(jnp.asarray(x, self.dtype), chosen, weights, count, experts)


class SparseMLP(nnx.Module):
    """Each token goes to its most probable experts. The router is no linear layer, so it is never quantized."""

    def __init__(self, config: DecoderConfig, layers: Stacked, norm: nnx.Module) -> None:
        self.each = config.experts_per_token
        self.norm = norm
        self.chunk: int | None = None
        self.router = Table(config.experts, config.width, layers.stack)
        self.experts = Experts(config, layers)

    def __call__(self, x: Array, counted: Array | None) -> tuple[Array, Array, Array | None]:
        """The output, the normalized input, and the router's totals for the balance loss."""
        x = self.norm(x)
        logits = contract("...i,ei->...e", *(jnp.asarray(y, self.experts.dtype) for y in (x, self.router.weight[...])))
        probabilities = jax.nn.softmax(by_token(logits))
        weights, chosen = jax.lax.top_k(probabilities, self.each)
        totals = None if counted is None else routing_totals(probabilities, chosen, counted)
        weights = weights / weights.sum(-1, keepdims=True)
        return by_tokens(operator.call, self.chunk, self.experts, x, chosen, weights), x, totals
