"""AdamW's options, which all its variants share (Loshchilov and Hutter, 2019, arXiv:1711.05101).

p -= lr * (m̂ / (sqrt(v̂) + eps) + weight_decay * p), where m̂ and v̂ are the bias-corrected moving averages of the
gradient and of its square.
"""

from typing import Annotated

from pydantic import Field

from meshwright.interfaces import Optimizer

__all__ = ["AdamOptions"]

_Beta = Annotated[float, Field(ge=0, lt=1)]


class AdamOptions(Optimizer):
    """The keys of every kind of AdamW."""

    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The decay rates of the first and second moments: the moving averages of the gradient and of its square."""
    eps: float = Field(1e-8, gt=0)
    """The epsilon that is added to the square root of the second moment."""
