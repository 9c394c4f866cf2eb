"""Softmax over attention's scores."""

from meshwright import ops
from meshwright.arrays import Array
from meshwright_layers.nn.transformer import Part
from meshwright_layers.options import KernelOptions


class Softmax(Part):
    """softmax(scale * scores + bias) over the keys that a query may see. A query that sees none gives zeros.

    It takes (batch, heads, queries, keys). With `causal`, the last query aligns with the last key.
    """

    def __init__(self, *, scale: float = 1.0, causal: bool = False) -> None:
        super().__init__()
        self.scale = scale
        self.causal = causal
        self.kernels = KernelOptions()

    def forward(self, scores: Array, mask: Array | None = None, bias: Array | None = None) -> Array:
        """The probabilities. `mask` and `bias` broadcast to the scores, and in `mask` True may attend."""
        scores, scale = (scores, self.scale) if bias is None else (self.scale * scores + bias, 1.0)
        return ops.softmax(scores, scale=scale, mask=mask, causal=self.causal, implementation=self.kernels.softmax)
