"""Optimizers: one definition, given to each framework's own implementation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from meshwright.arrays import Array
from meshwright.interfaces import Optimizer

_Beta = Annotated[float, Field(ge=0, lt=1)]


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019, arXiv:1711.05101).

    p -= lr * (m̂ / (sqrt(v̂) + eps) + weight_decay * p), where m̂ and v̂ are the bias-corrected
    averages of the gradient and of its square.
    """

    name: Literal["adamw"] = "adamw"
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: float = Field(1e-8, gt=0)

    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        from meshwright_train.optimizers.torch import adamw

        return adamw(self, groups)

    def for_jax(self, lr: Array, decays: Any) -> Any:
        from meshwright_train.optimizers.jax import adamw

        return adamw(self, lr, decays)
