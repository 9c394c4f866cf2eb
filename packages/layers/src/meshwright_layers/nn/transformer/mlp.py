"""The feed-forward block."""

from collections.abc import Sequence
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array, widen
from meshwright.errors import suggest
from meshwright.kernels.activations import ACTIVATIONS, activate
from meshwright.linear import LayerAxes
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.chunks import by_tokens, checkpointed
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.nn.transformer.norm import NormKind
from meshwright_layers.options import KernelOptions


class LayerNormMLP(Part):
    """A feed-forward block: a norm, an up projection for each activation, their product, and a down projection.

    Its layers are `norm`, `up` for the last activation, `gate`, `gate_2` and so on for those before it, and `down`.

    Args:
        features: The size of the last axis of the input and the output.
        hidden: The width of each up projection.
        activations: Each of "silu", "gelu", "gelu_tanh", "relu" and "linear". ("silu", "linear") is SwiGLU.
        norm: "layernorm" or "rmsnorm". None leaves the norm out.
        eps: The epsilon that the norm adds to the variance.
        zero_centered: The norm multiplies by `1 + weight`, and its weight starts at 0.
        return_norm: Return the norm's output too.
        dropout: The dropout rate on the hidden features, after the activations are multiplied.
        chunk: Compute so many tokens of each sequence at a time, and save none of their hidden features.
        use_bias: Whether the linear layers have biases.
        scale_init: The initializer of the norm's weight. By default ones, or with `zero_centered` zeros.
        kernel_init: The initializer of the linear layers' weights.
        bias_init: The initializer of their biases.
        dropout_stream: The name of the stream in `rngs` that dropout draws from.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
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
        known = (*ACTIVATIONS, "linear")
        for name in self.activations or ("",):  # None at all is a mistake too.
            if name not in known:
                raise UsageError(f"There is no activation {name!r}. {suggest(name, known)}")
        seeds = self.seeds(rngs)
        self.features = features
        self.hidden = hidden
        self.chunk = chunk
        self.return_norm = return_norm
        self.kernels = KernelOptions()
        norm_options = {"eps": eps, "zero_centered": zero_centered, "scale_init": scale_init, "rngs": seeds}
        self.norm = norm and self.layer_class("LayerNorm")(features, norm=norm, **norm_options)
        gates = ["gate" if i == 1 else f"gate_{i}" for i in range(1, len(self.activations))]
        self.up_names = (*gates, "up")
        dense = self.layer_class("Dense")
        options = {"use_bias": use_bias, "kernel_init": kernel_init, "bias_init": bias_init, "rngs": seeds}
        for name in self.up_names:
            setattr(self, name, dense(features, hidden, **options))
        self.down = dense(hidden, features, **options)
        self.dropout = self.layer_class("Dropout")(dropout, dropout_stream, seeds)

    def layer_axes(self) -> LayerAxes:
        """The logical axes of its linear layers, for sharding."""
        return LayerAxes({**dict.fromkeys(self.up_names, ("mlp", None)), "down": (None, "mlp")}, accepts_shards=True)

    @property
    def is_gated(self) -> bool:
        """Whether it is a gated MLP, such as SwiGLU, and so uses the gated_activation op."""
        return self.activations[1:] == ("linear",) and self.activations[0] != "linear"

    def forward(self, x: Array) -> Any:
        """Normalize, and apply the MLP.

        Args:
            x: The input, (..., features).

        Returns:
            An array of the same shape, and with `return_norm` also the norm's output.
        """
        self.check_input(x, self.features)
        normed = x if self.norm is None else self.norm(x)
        y = by_tokens(LayerNormMLP._feed_forward, self.chunk, self, normed)
        return (y, normed) if self.return_norm else y

    def _feed_forward(self, x: Array) -> Array:
        ups = self.project_all([getattr(self, name) for name in self.up_names], x)
        activations = self.activations

        def multiply_activations(*ups: Array) -> Array:
            product = None
            for up, name in zip(ups, activations, strict=True):
                factor = widen(up) if name == "linear" else activate(up, name)
                product = factor if product is None else product * factor
            return namespace(ups[0]).astype(product, ups[0].dtype)

        if self.is_gated:
            hidden = ops.gated_activation(*ups, activation=activations[0], implementation=self.kernels.gated_activation)
        else:
            hidden = checkpointed(multiply_activations, *ups)
        return self.project(self.down, self.dropout(hidden, self.hidden))
