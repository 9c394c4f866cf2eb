"""LayerNorm and RMSNorm."""

from typing import Literal

from meshwright import UsageError, ops
from meshwright.arrays import Array
from meshwright_layers.initializers import Initializer, ones, zeros
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.options import KernelOptions

NormKind = Literal["layernorm", "rmsnorm"]


class LayerNorm(Part):
    """LayerNorm or RMSNorm over the last axis, computed in f32 or wider. Its state is `weight`, and perhaps `bias`.

    Args:
        features: The size of the last axis.
        norm: "layernorm" subtracts the mean, and "rmsnorm" does not.
        eps: The epsilon that is added to the variance.
        zero_centered: Multiply by `1 + weight`. The weight then starts at 0.
        use_bias: Whether it adds a bias. By default, a layernorm does and an rmsnorm does not.
        scale_init: The initializer of the weight. By default ones, or with `zero_centered` zeros.
        bias_init: The initializer of the bias.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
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
        default_init = zeros if zero_centered else ones
        self.weight = self.parameter(scale_init or default_init, (features,), seeds)
        if use_bias is None:
            use_bias = norm == "layernorm"
        self.bias = self.parameter(bias_init, (features,), seeds) if use_bias else None

    def forward(self, x: Array) -> Array:
        """Normalize. The result has the input's shape and dtype.

        Args:
            x: The input, (..., features).
        """
        self.check_input(x, self.features)
        weight = self.value(self.weight)
        bias = self.value(self.bias)
        kernel = self.kernels.norm
        return ops.norm(
            x, weight, bias, kind=self.norm, eps=self.eps, zero_centered=self.zero_centered, implementation=kernel
        )
