"""Softmax over attention's scores."""

from meshwright import ops
from meshwright.arrays import Array
from meshwright_layers.nn.transformer import Part
from meshwright_layers.options import KernelOptions


class Softmax(Part):
    """Masked softmax: `softmax(scale * scores + bias)` over the keys that a query may see.

    A query that sees none gives zeros.

    Args:
        scale: What multiplies the scores.
        causal: A query sees no later key. The last query aligns with the last key.
    """

    def __init__(self, *, scale: float = 1.0, causal: bool = False) -> None:
        super().__init__()
        self.scale = scale
        self.causal = causal
        self.kernels = KernelOptions()

    def forward(self, scores: Array, mask: Array | None = None, bias: Array | None = None) -> Array:
        """The attention probabilities, in the shape of the scores.

        Args:
            scores: An array of (batch, heads, queries, keys).
            mask: Booleans that broadcast to the scores. True may attend.
            bias: Added to the scaled scores, and broadcast likewise.
        """
        scale = self.scale
        if bias is not None:
            scores = scale * scores + bias
            scale = 1.0
        return ops.softmax(scores, scale=scale, mask=mask, causal=self.causal, implementation=self.kernels.softmax)
