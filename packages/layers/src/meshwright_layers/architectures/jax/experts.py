"""The decoder's mixture of experts, as in Mixtral."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright import ops
from meshwright.arrays.jax import contract
from meshwright.experts import mix, routing_totals
from meshwright.linear import LinearLayout
from meshwright.modules.jax import parameters
from meshwright_layers.architectures.jax.families import DecoderConfig
from meshwright_layers.architectures.jax.parts import Dense, Stack, Table, by_token
from meshwright_layers.options import KernelOptions


class GroupedDense(Dense):
    """A stack of experts, on the last axis of `stack`."""

    def linear_layout(self) -> LinearLayout:
        return replace(super().linear_layout(), grouped=True)

    def __call__(self, x: Array, *sizes: Array) -> Any:
        return ops.grouped_matmul(jnp.asarray(x, self.dtype), self.weight[...], *sizes)


class Experts(nnx.Module):
    def __init__(self, config: DecoderConfig, stack: Stack) -> None:
        self.activation, self.kernels, stack = config.activation, KernelOptions(), (*stack, config.experts)
        self.dtype: Any = None
        self.gate, self.up = (GroupedDense(stack, config.width, config.mlp_width, bias=False) for _ in range(2))
        self.down = GroupedDense(stack, config.mlp_width, config.width, bias=False)

    def expert_layers(self) -> tuple[str, str, str]:
        return "gate", "up", "down"

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Any:
        def experts(rows: Array, sizes: Array) -> Any:
            gate, up, kernel = self.gate(rows, sizes), self.up(rows, sizes), self.kernels.gated_activation
            return self.down(ops.gated_activation(gate, up, activation=self.activation, implementation=kernel), sizes)

        count = next(iter(parameters(self.gate).values())).value.shape[0]
        return mix(jnp.asarray(x, self.dtype), chosen, weights, count, experts)


class SparseMLP(nnx.Module):
    """Each token goes to its most probable experts. The router is no linear layer, so it is never quantized."""

    def __init__(self, config: DecoderConfig, stack: Stack) -> None:
        self.each = config.experts_per_token
        self.router, self.experts = Table(config.experts, config.width, stack), Experts(config, stack)

    def __call__(self, x: Array, counted: Array | None) -> tuple[Array, Array | None]:
        logits = contract("...i,ei->...e", *(jnp.asarray(y, self.experts.dtype) for y in (x, self.router.weight[...])))
        probabilities = jax.nn.softmax(by_token(logits))
        weights, chosen = jax.lax.top_k(probabilities, self.each)
        totals = None if counted is None else routing_totals(probabilities, chosen, counted)
        return self.experts(x, chosen, weights / weights.sum(-1, keepdims=True)), totals
