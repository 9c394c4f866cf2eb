"""Recognises a gated MLP, such as SwiGLU, by what it computes, whatever its layers are called."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.kernels.activations import ACTIVATIONS
from meshwright.linear import LinearLayout
from meshwright.modules import layout_of
from meshwright_layers.models.torch.proxy import input_count, proxy_of, same_function
from meshwright_layers.nn.fused_projections.torch import project, project_recomputing_input
from meshwright_layers.transforms.swapping.torch.kernel import REFERENCE, Kernel


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate(x)) * up(x)).

    Attributes:
        gate: The name of the gate layer. It is also `up` if one fused layer gives both.
        up: The name of the up layer.
        down: The name of the down layer.
        gate_index: Which of a fused layer's two outputs is the gate, 0 or 1.
        activation: The activation's name.
    """

    gate: str
    up: str
    down: str
    gate_index: int
    activation: str

    def forward(self, kernel: Kernel, module: Any, x: Tensor) -> Tensor:
        if self.gate == self.up:
            outputs = getattr(module, self.gate)(x).chunk(2, dim=-1)
            gate = outputs[self.gate_index]
            up = outputs[1 - self.gate_index]
        else:
            gate, up = project([getattr(module, self.gate), getattr(module, self.up)], x)
        activate = partial(ops.gated_activation, activation=self.activation)
        return project_recomputing_input(getattr(module, self.down), partial(kernel.run, activate), gate, up)

    def __str__(self) -> str:
        return f"the gated_activation op: {self.activation}"


def is_candidate(module: nn.Module) -> bool:
    """Whether it has the linear layers of a gated MLP, and no other state."""
    layers = _linear_layers(module)
    if not any(_wirings(layers)) or input_count(module) != 1:
        return False
    state = itertools.chain(module.named_parameters(), module.named_buffers())
    return all(name.partition(".")[0] in layers for name, _ in state)


def probe(module: nn.Module) -> GatedMLP | None:
    """The gated MLP that the module computes, if it computes one."""
    proxy = proxy_of(module)
    layers = _linear_layers(module)
    for wiring, activation in itertools.product(_wirings(layers), ACTIVATIONS):
        mlp = GatedMLP(*wiring, activation)
        width = layers[mlp.gate].in_features
        # Large inputs show a clamp, which some families put on the gate.
        calls = [[size * torch.randn((2, 3, width), dtype=torch.float32)] for size in (1, 30, 1e4)]
        if same_function(proxy, partial(mlp.forward, REFERENCE, proxy), calls):
            return mlp
    return None


def _linear_layers(module: nn.Module) -> dict[str, LinearLayout]:
    layouts = {name: layout_of(child) for name, child in module.named_children()}
    return {name: layout for name, layout in layouts.items() if layout}


def _wirings(layers: dict[str, LinearLayout]) -> Iterator[tuple[str, str, str, int]]:
    """The ways in which layers of these shapes could form a gated MLP, as its gate, up, down and gate_index."""
    if len(layers) == 2:
        for fused, down in itertools.permutations(layers):
            if layers[fused].out_features == 2 * layers[down].in_features:
                yield fused, fused, down, 0
                yield fused, fused, down, 1
    elif len(layers) == 3:
        for gate, up, down in itertools.permutations(layers):
            inputs_fit = layers[gate].in_features == layers[up].in_features
            if inputs_fit and layers[gate].out_features == layers[up].out_features == layers[down].in_features:
                yield gate, up, down, 0
