"""The feed-forward block."""

from collections.abc import Sequence
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array, widen
from meshwright.errors import suggest
from meshwright.kernels.activations import ACTIVATIONS, activate
from meshwright.linear import LayerAxes
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.chunks import by_tokens, recomputed
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.nn.transformer.norm import NormKind
from meshwright_layers.options import KernelOptions


class LayerNormMLP(Part):
    """A norm, a projection for each activation, the product of those, and a projection back.

    Its layers are `norm`, `up` for the last activation, `gate`, `gate_2` and so on for those before it, and `down`.

    Args:
        activations: each of "silu", "gelu", "gelu_tanh", "relu" and "linear". ("silu", "linear") is SwiGLU.
        norm: None leaves the norm out.
        dropout: the rate, on the product.
        chunk: compute so many tokens of each row at a time, and keep none of their hidden features.
        return_norm: return the norm's output too.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        activations: str | Sequence[str] = ("gelu",),
        norm: NormKind | None = "layernorm",
        eps: float = 1e-6,
        zero_centered: bool = False,
        return_norm: bool = False,
        dropout: float = 0.0,
        chunk: int | None = None,
        use_bias: bool = True,
        scale_init: Initializer | None = None,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        dropout_stream: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        self.check_sizes(features=features, hidden=hidden, chunk=chunk)
        self.activations = (activations,) if isinstance(activations, str) else tuple(activations)
        for name in self.activations or ("",):
            if name not in (known := (*ACTIVATIONS, "linear")):
                raise UsageError(f"There is no activation {name!r}. {suggest(name, known)}")
        seeds = self.seeds(rngs)
        self.features = features
        self.hidden = hidden
        self.chunk = chunk
        self.return_norm = return_norm
        self.kernels = KernelOptions()
        options: Any = {"eps": eps, "zero_centered": zero_centered, "scale_init": scale_init, "rngs": seeds}
        self.norm = norm and self.kind("LayerNorm")(features, norm=norm, **options)
        self.ups = (*(f"gate_{i}" if i > 1 else "gate" for i in range(1, len(self.activations))), "up")
        options = {"use_bias": use_bias, "kernel_init": kernel_init, "bias_init": bias_init, "rngs": seeds}
        for name in self.ups:
            setattr(self, name, self.kind("Dense")(features, hidden, **options))
        self.down = self.kind("Dense")(hidden, features, **options)
        self.dropout = self.kind("Dropout")(dropout, dropout_stream, seeds)

    def layer_axes(self) -> LayerAxes:
        """The logical axes of its linear layers, for sharding."""
        return LayerAxes({**dict.fromkeys(self.ups, ("mlp", None)), "down": (None, "mlp")}, takes_parts=True)

    @property
    def is_gated(self) -> bool:
        """Whether it uses the gated_activation op."""
        return self.activations[1:] == ("linear",) and self.activations[0] != "linear"

    def forward(self, x: Array) -> Any:
        """(..., features) to the same shape, and with `return_norm` also the norm's output."""
        self.check_input(x, self.features)
        normed = x if self.norm is None else self.norm(x)
        y = by_tokens(LayerNormMLP._feed, self.chunk, self, normed)
        return (y, normed) if self.return_norm else y

    def _feed(self, x: Array) -> Array:
        ups = self.project_all([getattr(self, name) for name in self.ups], x)
        activations = self.activations

        def multiplied(*ups: Array) -> Array:
            product = None
            for up, name in zip(ups, activations, strict=True):
                factor = widen(up) if name == "linear" else activate(up, name)
                product = factor if product is None else product * factor
            return namespace(ups[0]).astype(product, ups[0].dtype)

        if self.is_gated:
            hidden = ops.gated_activation(*ups, activation=activations[0], implementation=self.kernels.gated_activation)
        else:
            hidden = recomputed(multiplied, *ups)
        return self.project(self.down, self.dropout(hidden, self.hidden))
