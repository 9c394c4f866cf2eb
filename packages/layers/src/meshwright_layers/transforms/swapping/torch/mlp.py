"""Recognises a gated MLP by what it computes, whatever its layers are called."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.kernels.activations import ACTIVATIONS
from meshwright.linear import LinearLayout
from meshwright.modules import layout_of
from meshwright_layers.models.torch.proxy import same_function, takes_one_input, twin_of
from meshwright_layers.nn.fused_projections.torch import project, project_made
from meshwright_layers.transforms.swapping.torch.kernel import REFERENCE, Kernel


@dataclass(frozen=True)
class GatedMLP:
    """The names of the layers. If `gate` is `up`, that layer gives both, and `gate_half` is the gate's."""

    gate: str
    up: str
    down: str
    gate_half: int
    activation: str

    def forward(self, kernel: Kernel, module: Any, x: Tensor) -> Tensor:
        if self.gate == self.up:
            halves = getattr(module, self.gate)(x).chunk(2, dim=-1)
            gate = halves[self.gate_half]
            up = halves[1 - self.gate_half]
        else:
            gate, up = project([getattr(module, self.gate), getattr(module, self.up)], x)
        activate = partial(ops.gated_activation, activation=self.activation)
        return project_made(getattr(module, self.down), partial(kernel.run, activate), gate, up)

    def __str__(self) -> str:
        return f"the gated_activation op: {self.activation}"


def _layers(module: nn.Module) -> dict[str, LinearLayout]:
    return {name: layout for name, child in module.named_children() if (layout := layout_of(child))}


def _wirings(layers: dict[str, LinearLayout]) -> list[tuple[str, str, str, int]]:
    """The ways in which layers of these shapes could form a gated MLP."""
    if len(layers) == 2:
        pairs = itertools.permutations(layers)
        return [
            (a, a, b, half) for a, b in pairs if layers[a].out_features == 2 * layers[b].in_features for half in (0, 1)
        ]
    return [
        (gate, up, down, 0)
        for gate, up, down in (itertools.permutations(layers) if len(layers) == 3 else ())
        if layers[gate].in_features == layers[up].in_features
        and layers[gate].out_features == layers[up].out_features == layers[down].in_features
    ]


def is_candidate(module: nn.Module) -> bool:
    layers = _layers(module)
    if not _wirings(layers) or not takes_one_input(module):
        return False
    state = itertools.chain(module.named_parameters(), module.named_buffers())
    return all(name.partition(".")[0] in layers for name, _ in state)


def probe(module: nn.Module) -> GatedMLP | None:
    twin = twin_of(module)
    layers = _layers(module)
    for wiring, activation in itertools.product(_wirings(layers), ACTIVATIONS):
        mlp = GatedMLP(*wiring, activation)
        width = layers[wiring[0]].in_features
        # Large inputs show a clamp, which some families put on the gate.
        inputs = [size * torch.randn((2, 3, width), dtype=torch.float32) for size in (1, 30, 1e4)]
        if same_function(twin, partial(mlp.forward, REFERENCE, twin), inputs):
            return mlp
    return None
