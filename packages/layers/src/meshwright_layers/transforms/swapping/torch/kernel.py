"""How a swapped part calls its op."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from meshwright.arrays.torch.second_derivatives import like_reference


@dataclass(frozen=True)
class Kernel:
    """With no `name`, the best one. A second derivative costs the host a little time in every pass."""

    name: str | None
    has_second_derivative: bool = False

    def run(self, op: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        y = op(*inputs, implementation=self.name)
        return like_reference(y, partial(op, implementation="reference"), *inputs) if self.has_second_derivative else y


REFERENCE = Kernel("reference")
