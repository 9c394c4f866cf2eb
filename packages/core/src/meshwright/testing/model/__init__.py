"""The suites' tiny transformer. Its modules are written once, and are built from a `Backend`'s layers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from meshwright import ops
from meshwright.arrays import Array, namespace
from meshwright.experts import mix_experts
from meshwright.linear import LayerAxes, LinearLayout, dense_layout
from meshwright.runtime.run import Run
from meshwright.runtime.seeds import generator

_WIDTH = 32
_HEADS = 4
_HIDDEN = 48
_EXPERTS = 4
_VOCAB = 40
LEARNING_RATE = 0.5
MOMENTUM = 0.9
#: Below the gradients' norms, so that every step clips.
MAX_NORM = 0.2


class Backend(Protocol):
    """A framework's layers, which are given their weights as NumPy arrays, and its training loop."""

    def module(self, part: type) -> type:
        """Make one of the classes below a module of the framework."""

    def module_list(self, modules: list[Any]) -> Any: ...
    def parameter(self, value: Any) -> Any: ...
    def linear(self, weight: Any, bias: Any = None) -> Any: ...
    def embedding(self, weight: Any) -> Any: ...

    def train(self, run: Run, model: Any, steps: Iterable[list[Any]]) -> Iterator[tuple[float, float]]:
        """Train with SGD, on a list of micro-batches for each step. Yields each step's loss and gradient norm."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def _random_weight(name: str, *shape: int) -> Array:
    return generator(0, name).standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


class Block:
    """A residual branch. It holds the sum too, as a pipeline needs."""

    def branch(self, x: Array, tokens: Array) -> Array:
        raise NotImplementedError

    def forward(self, x: Array, tokens: Array) -> Array:
        return x + self.branch(ops.norm(x), tokens)


class Attention(Block):
    def __init__(self, framework: Backend) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (framework.linear(_random_weight(name, _WIDTH, _WIDTH)) for name in "qkvo")

    def layer_axes(self) -> LayerAxes:
        layers = {"q": ("heads", None), "k": ("kv_heads", None), "v": ("kv_heads", None), "o": (None, "heads")}
        return LayerAxes(layers, accepts_shards=True, heads=(_HEADS, _HEADS))

    def branch(self, x: Array, tokens: Array) -> Array:
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, _WIDTH // _HEADS) for layer in (self.q, self.k, self.v))
        return self.o(ops.attention(q, k, v, causal=True).reshape(*x.shape[:2], -1))


class MLP(Block):
    def __init__(self, framework: Backend) -> None:
        super().__init__()
        self.up = framework.linear(_random_weight("up", _HIDDEN, _WIDTH), _random_weight("up bias", _HIDDEN))
        self.down = framework.linear(_random_weight("down", _WIDTH, _HIDDEN), _random_weight("down bias", _WIDTH))

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"up": ("mlp", None), "down": (None, "mlp")}, accepts_shards=True)

    def branch(self, x: Array, tokens: Array) -> Array:
        return self.down(namespace(x).tanh(self.up(x)))


class Stack:
    """One linear layer for each expert."""

    def __init__(self, framework: Backend, weight: Array) -> None:
        super().__init__()
        self.weight = framework.parameter(weight)
        self.layout = replace(dense_layout(weight.shape, bias=False), grouped=True)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    def forward(self, rows: Array, sizes: Array) -> Array:
        return ops.grouped_matmul(rows, self.weight[...], sizes)


class Experts:
    def __init__(self, framework: Backend) -> None:
        super().__init__()
        stack = framework.module(Stack)
        self.gate = stack(framework, _random_weight("gates", _EXPERTS, _HIDDEN, _WIDTH))
        self.up = stack(framework, _random_weight("ups", _EXPERTS, _HIDDEN, _WIDTH))
        self.down = stack(framework, _random_weight("downs", _EXPERTS, _WIDTH, _HIDDEN))

    def expert_layers(self) -> tuple[str, str, str]:
        return "gate", "up", "down"

    def forward(self, x: Array, chosen: Array, weights: Array) -> Array:
        def experts(rows: Array, sizes: Array) -> Array:
            return self.down(ops.gated_activation(self.gate(rows, sizes), self.up(rows, sizes)), sizes)

        return mix_experts(x, chosen, weights, self.gate.weight[...].shape[0], experts)


class Mixture(Block):
    """A token's id chooses its experts, so that rounding cannot."""

    def __init__(self, framework: Backend) -> None:
        super().__init__()
        self.experts = framework.module(Experts)(framework)

    def branch(self, x: Array, tokens: Array) -> Array:
        xp = namespace(x)
        chosen = xp.stack([tokens, tokens // 7], axis=-1) % _EXPERTS
        weights = xp.tanh(x[..., :2])
        return self.experts(x, chosen, weights)


class Model:
    def __init__(self, framework: Backend) -> None:
        super().__init__()
        self.embed = framework.embedding(_random_weight("embed", _VOCAB, _WIDTH))
        self.layers = framework.module_list([framework.module(kind)(framework) for kind in (Attention, MLP, Mixture)])
        self.head = framework.linear(_random_weight("head", 8, _WIDTH))

    def forward(self, tokens: Array, targets: Array) -> Array:
        """Each token's loss."""
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, tokens)
        return ((self.head(x) - targets) ** 2).mean(-1)


def batches() -> Iterator[list[tuple[Array, Array, Array]]]:
    """For each step, two micro-batches of tokens, targets and a loss mask. The sequences have unequal counts."""
    rng = generator(0, "batches")
    for _ in range(3):
        tokens = rng.integers(0, _VOCAB, (2, 4, 16), np.int32)
        targets = rng.standard_normal((2, 4, 16, 8), np.float32)
        loss_mask = rng.random((2, 4, 16)) < np.linspace(0.2, 1, 4)[:, None]
        yield list(zip(tokens, targets, loss_mask, strict=True))
