"""How a swapped module calls its op."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from meshwright.arrays.torch.second_derivatives import reference_double_backward


@dataclass(frozen=True)
class Kernel:
    """The kernel with which a swapped module runs its op.

    Attributes:
        name: None for the best one that can serve.
        has_second_derivative: Whether to take that from the op's reference. It costs the host a little time in every
            pass.
    """

    name: str | None
    has_second_derivative: bool = False

    def run(self, op: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        y = op(*inputs, implementation=self.name)
        if not self.has_second_derivative:
            return y
        return reference_double_backward(y, partial(op, implementation="reference"), *inputs)


REFERENCE = Kernel("reference")
