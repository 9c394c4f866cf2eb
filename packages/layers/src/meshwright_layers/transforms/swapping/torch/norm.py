"""Recognises RMSNorm and LayerNorm by what they compute, also where a second input gates the result."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.kernels.activations import ACTIVATIONS
from meshwright_layers.models.torch.proxy import input_count, proxy_of, same_function
from meshwright_layers.nn.fused_projections.torch import recompute_in_backward
from meshwright_layers.transforms.swapping.torch.kernel import REFERENCE, Kernel


@dataclass(frozen=True)
class Norm:
    """The arguments with which the norm op computes what a module does.

    Attributes:
        kind: "rmsnorm" or "layernorm".
        eps: Added to the mean square.
        zero_centered: Whether the factor is 1 + weight.
        gate_activation: For a module that gives activation(gate) * norm(x), as in Gated DeltaNet, that activation.
    """

    kind: str
    eps: float
    zero_centered: bool
    gate_activation: str | None = None

    def forward(self, kernel: Kernel, module: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
        norm = partial(ops.norm, kind=self.kind, eps=self.eps, zero_centered=self.zero_centered)
        y = recompute_in_backward(partial(kernel.run, norm), x, module.weight, getattr(module, "bias", None))
        if gate is None or self.gate_activation is None:
            return y
        # The plan's `kernels.norm` need not have this op.
        gate_kernel = kernel if kernel == REFERENCE else replace(kernel, name=None)
        activate = partial(ops.gated_activation, activation=self.gate_activation)
        return gate_kernel.run(activate, gate.to(y.dtype).expand_as(y), y)

    def __str__(self) -> str:
        kind = f"zero-centred {self.kind}" if self.zero_centered else self.kind
        gated = f", gated by {self.gate_activation}" if self.gate_activation else ""
        return f"the norm op: {kind}, eps {self.eps:g}{gated}"


def is_candidate(module: nn.Module) -> bool:
    """Whether it has a vector of weights, perhaps a bias, and nothing else."""
    parameters = dict(module.named_parameters(recurse=False))
    if "weight" not in parameters or parameters["weight"].ndim != 1 or set(parameters) - {"weight", "bias"}:
        return False
    return not list(module.children()) and not list(module.buffers())


def probe(module: nn.Module) -> Norm | None:
    """The norm that the module computes, if it computes one."""
    count = input_count(module)
    if count not in (1, 2):
        return None
    proxy: Any = proxy_of(module)
    width = proxy.weight.shape[0]
    epsilons = [value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1]
    activations = [None] if count == 1 else list(ACTIVATIONS)
    kinds = "rmsnorm", "layernorm"
    for eps, kind, zero_centered, activation in itertools.product(epsilons, kinds, (False, True), activations):
        # Inputs near sqrt(eps) show where eps enters, large ones a clamp, and each rank its axis.
        magnitudes = {(3, width): math.sqrt(eps), (2, 3, width): 1.0, (2, 3, 2, width): 1e3}
        calls = [
            [magnitude * (torch.randn(shape, dtype=torch.float32) + 0.5) for _ in range(count)]
            for shape, magnitude in magnitudes.items()
        ]
        norm = Norm(kind, eps, zero_centered, activation)
        if same_function(proxy, partial(norm.forward, REFERENCE, proxy), calls):
            return norm
    return None
