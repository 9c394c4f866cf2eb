"""Recognises RMSNorm and LayerNorm by what they compute."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright_layers.models.torch.proxy import proxy_of, same_function, takes_one_input
from meshwright_layers.nn.fused_projections.torch import recompute_in_backward
from meshwright_layers.transforms.swapping.torch.kernel import REFERENCE, Kernel


@dataclass(frozen=True)
class Norm:
    """The arguments with which the norm op computes what a module does."""

    kind: str
    eps: float
    zero_centered: bool

    def forward(self, kernel: Kernel, module: Any, x: Tensor) -> Tensor:
        norm = partial(ops.norm, kind=self.kind, eps=self.eps, zero_centered=self.zero_centered)
        return recompute_in_backward(partial(kernel.run, norm), x, module.weight, getattr(module, "bias", None))

    def __str__(self) -> str:
        kind = f"zero-centred {self.kind}" if self.zero_centered else self.kind
        return f"the norm op: {kind}, eps {self.eps:g}"


def is_candidate(module: nn.Module) -> bool:
    """Whether it has a vector of weights, perhaps a bias, and nothing else."""
    parameters = dict(module.named_parameters(recurse=False))
    if "weight" not in parameters or parameters["weight"].ndim != 1 or set(parameters) - {"weight", "bias"}:
        return False
    return not list(module.children()) and not list(module.buffers())


def probe(module: nn.Module) -> Norm | None:
    """The norm that the module computes, if it computes one."""
    if not takes_one_input(module):
        return None
    proxy: Any = proxy_of(module)
    width = proxy.weight.shape[0]
    epsilons = [value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1]
    for eps, kind, zero_centered in itertools.product(epsilons, ("rmsnorm", "layernorm"), (False, True)):
        # Inputs near sqrt(eps) show where eps enters, large ones a clamp, and each rank its axis.
        magnitudes = {(3, width): math.sqrt(eps), (2, 3, width): 1.0, (2, 3, 2, width): 1e3}
        inputs = [
            magnitude * (torch.randn(shape, dtype=torch.float32) + 0.5) for shape, magnitude in magnitudes.items()
        ]
        norm = Norm(kind, eps, zero_centered)
        if same_function(proxy, partial(norm.forward, REFERENCE, proxy), inputs):
            return norm
    return None
