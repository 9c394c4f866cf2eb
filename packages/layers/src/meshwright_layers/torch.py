"""Transformer layers as `torch.nn.Module`s. `meshwright_layers.jax` has the same, with the same arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.arrays.torch import autocast
from meshwright_layers.initializers import Initializer
from meshwright_layers.nn import transformer
from meshwright_layers.nn.fused_projections.torch import project
from meshwright_layers.nn.transformer import attention, dense, dropout, layer, mlp, norm, relative, softmax

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "Softmax",
    "TransformerLayer",
]


class _GlobalSeeds:
    """Seeds from torch's global generator."""

    def next_seed(self, stream: str) -> Any:
        return np.array(torch.randint(2**32, (2,), device="cpu").tolist(), np.uint32)


class Part(transformer.Part, nn.Module):
    """The PyTorch backend of the layers."""

    def layer_class(self, name: str) -> Any:
        return globals()[name]

    def seeds(self, rngs: transformer.Rngs) -> transformer.Seeds:
        return _GlobalSeeds() if rngs is None else super().seeds(rngs)

    def parameter(self, initializer: Initializer, shape: tuple[int, ...], seeds: transformer.Seeds) -> nn.Parameter:
        value = torch.empty(shape)
        seed = seeds.next_seed("params")
        if not value.is_meta:
            initial = np.array(transformer.draw_values(initializer, shape, seed))
            value.copy_(torch.from_numpy(initial))
        return nn.Parameter(value)

    def value(self, parameter: Any) -> Any:
        return parameter

    def cast_for_matmul(self, x: Tensor) -> Tensor:
        return autocast(x)

    def project_all(self, layers: Sequence[Any], x: Tensor) -> list[Tensor]:
        return project(layers, x)


class Dropout(dropout.Dropout, nn.Dropout):
    """Dropout whose seeds combine its stream's seed with a draw from torch's generator.

    Gradient checkpointing and checkpoints both restore that generator.
    """

    def __init__(self, rate: float, stream: str, seeds: transformer.Seeds) -> None:
        super().__init__(dropout.checked_rate(rate))
        self.salt = int(seeds.next_seed(stream)[0]) >> 1

    @property
    def rate(self) -> float:
        return self.p

    def next_seed(self, like: Tensor) -> Tensor | None:
        if not self.training:
            return None
        return torch.randint(2**31 - 1, (), dtype=torch.int32, device=like.device) ^ self.salt


class Dense(dense.Dense, Part):
    as_projection = dense.Dense.as_projection

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class DenseGeneral(dense.DenseGeneral, Part):
    __doc__ = dense.DenseGeneral.__doc__


class LayerNorm(norm.LayerNorm, Part):
    __doc__ = norm.LayerNorm.__doc__


class LayerNormDenseGeneral(dense.LayerNormDenseGeneral, Part):
    __doc__ = dense.LayerNormDenseGeneral.__doc__


class LayerNormMLP(mlp.LayerNormMLP, Part):
    __doc__ = mlp.LayerNormMLP.__doc__


class MultiHeadAttention(attention.MultiHeadAttention, Part):
    __doc__ = attention.MultiHeadAttention.__doc__


class RelativePositionBiases(relative.RelativePositionBiases, Part):
    __doc__ = relative.RelativePositionBiases.__doc__


class Softmax(softmax.Softmax, Part):
    __doc__ = softmax.Softmax.__doc__


class TransformerLayer(layer.TransformerLayer, Part):
    __doc__ = layer.TransformerLayer.__doc__
