"""The suites' tiny transformer. Its parts are written once, and take a framework's half of this folder as `half`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from meshwright import ops
from meshwright.arrays import Array, namespace
from meshwright.experts import mix
from meshwright.linear import LayerAxes, LinearLayout, dense_layout
from meshwright.runtime.seeds import generator

_WIDTH = 32
_HEADS = 4
_HIDDEN = 48
_EXPERTS = 4
_VOCAB = 40
#: The most is below the gradients' norms, so that every step clips.
RATE, MOMENTUM, MOST = 0.5, 0.9, 0.2


def _drawn(name: str, *shape: int) -> Array:
    return generator(0, name).standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


class Attention:
    def __init__(self, half: Any) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (half.linear(_drawn(name, _WIDTH, _WIDTH)) for name in "qkvo")

    def layer_axes(self) -> LayerAxes:
        layers = {"q": ("heads", None), "k": ("kv_heads", None), "v": ("kv_heads", None), "o": (None, "heads")}
        return LayerAxes(layers, takes_parts=True, heads=(_HEADS, _HEADS))

    def forward(self, x: Array, tokens: Array) -> Array:
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, _WIDTH // _HEADS) for layer in (self.q, self.k, self.v))
        return self.o(ops.attention(q, k, v, causal=True).reshape(*x.shape[:2], -1))


class MLP:
    def __init__(self, half: Any) -> None:
        super().__init__()
        self.up = half.linear(_drawn("up", _HIDDEN, _WIDTH), _drawn("up bias", _HIDDEN))
        self.down = half.linear(_drawn("down", _WIDTH, _HIDDEN), _drawn("down bias", _WIDTH))

    def layer_axes(self) -> LayerAxes:
        return LayerAxes({"up": ("mlp", None), "down": (None, "mlp")}, takes_parts=True)

    def forward(self, x: Array, tokens: Array) -> Array:
        return self.down(namespace(x).tanh(self.up(x)))


class Stack:
    """One linear layer for each expert."""

    def __init__(self, half: Any, weight: Array) -> None:
        super().__init__()
        self.weight = half.parameter(weight)
        self.layout = replace(dense_layout(weight.shape, bias=False), grouped=True)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    def forward(self, rows: Array, sizes: Array) -> Array:
        return ops.grouped_matmul(rows, self.weight[...], sizes)


class Experts:
    def __init__(self, half: Any) -> None:
        super().__init__()
        self.gate, self.up = (half.module(Stack)(half, _drawn(n, _EXPERTS, _HIDDEN, _WIDTH)) for n in ("gates", "ups"))
        self.down = half.module(Stack)(half, _drawn("downs", _EXPERTS, _WIDTH, _HIDDEN))

    def expert_layers(self) -> tuple[str, str, str]:
        return "gate", "up", "down"

    def forward(self, x: Array, chosen: Array, weights: Array) -> Array:
        def experts(rows: Array, sizes: Array) -> Array:
            return self.down(ops.gated_activation(self.gate(rows, sizes), self.up(rows, sizes)), sizes)

        return mix(x, chosen, weights, self.gate.weight[...].shape[0], experts)


class Mixture:
    """A token's id chooses its experts, so that rounding cannot."""

    def __init__(self, half: Any) -> None:
        super().__init__()
        self.experts = half.module(Experts)(half)

    def forward(self, x: Array, tokens: Array) -> Array:
        xp = namespace(x)
        return self.experts(x, xp.stack([tokens, tokens // 7], axis=-1) % _EXPERTS, xp.tanh(x[..., :2]))


class Model:
    def __init__(self, half: Any) -> None:
        super().__init__()
        self.embed = half.embedding(_drawn("embed", _VOCAB, _WIDTH))
        self.layers = half.List([half.module(kind)(half) for kind in (Attention, MLP, Mixture)])
        self.head = half.linear(_drawn("head", 8, _WIDTH))

    def forward(self, tokens: Array, targets: Array) -> Array:
        """Each token's loss."""
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(ops.norm(x), tokens)
        return ((self.head(x) - targets) ** 2).mean(-1)


def batches() -> Iterator[list[tuple[Array, Array, Array]]]:
    """For each step, two micro-batches of tokens, targets and the places that count, which rows have unequally."""
    rng = generator(0, "batches")
    for _ in range(3):
        tokens = rng.integers(0, _VOCAB, (2, 4, 16), np.int32)
        targets = rng.standard_normal((2, 4, 16, 8), np.float32)
        yield list(zip(tokens, targets, rng.random((2, 4, 16)) < np.linspace(0.2, 1, 4)[:, None], strict=True))
