"""LayerNorm and RMSNorm."""

from typing import Literal

from meshwright import UsageError, ops
from meshwright.arrays import Array
from meshwright_layers.initializers import Initializer, ones, zeros
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.options import KernelOptions

NormKind = Literal["layernorm", "rmsnorm"]


class LayerNorm(Part):
    """Normalizes the last axis, in f32 or wider. Its state is `weight`, and perhaps `bias`.

    Args:
        norm: "layernorm" subtracts the mean, and "rmsnorm" does not.
        zero_centered: multiply by 1 + weight. The weight then starts at 0.
        use_bias: by default, a layernorm has one and an rmsnorm has none.
    """

    def __init__(
        self,
        features: int,
        *,
        norm: NormKind = "layernorm",
        eps: float = 1e-6,
        zero_centered: bool = False,
        use_bias: bool | None = None,
        scale_init: Initializer | None = None,
        bias_init: Initializer = zeros,
        rngs: Rngs = 0,
    ) -> None:
        super().__init__()
        self.check_sizes(features=features)
        if norm not in ("layernorm", "rmsnorm"):
            raise UsageError(f'norm must be "layernorm" or "rmsnorm", not {norm!r}.')
        seeds = self.seeds(rngs)
        self.features = features
        self.norm = norm
        self.eps = eps
        self.zero_centered = zero_centered
        self.kernels = KernelOptions()
        self.weight = self.parameter(scale_init or (zeros if zero_centered else ones), (features,), seeds)
        has_bias = norm == "layernorm" if use_bias is None else use_bias
        self.bias = self.parameter(bias_init, (features,), seeds) if has_bias else None

    def forward(self, x: Array) -> Array:
        """(..., features) to the same shape and dtype."""
        self.check_input(x, self.features)
        weight = self.value(self.weight)
        bias = self.value(self.bias)
        kernel = self.kernels.norm
        return ops.norm(
            x, weight, bias, kind=self.norm, eps=self.eps, zero_centered=self.zero_centered, implementation=kernel
        )
