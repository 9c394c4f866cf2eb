"""Random init: the distribution of each tensor of a model that starts from a config."""

from dataclasses import dataclass

from meshwright.arrays import Array

#: The stream that parameters draw from, in the order of the layers, if they are more than a mean and noise.
COMPUTED = "computed parameters"


@dataclass(frozen=True, eq=False)
class RandomInit:
    """How a tensor is initialized: its mean, plus normal or uniform noise.

    Attributes:
        shape: The tensor's shape.
        mean: A number, or an array of the tensor's shape.
        std: The standard deviation of normal noise.
        bound: The largest size of uniform noise, if there is no `std`.
        zero_row: A row that starts at zero, as a padding token's embedding does.
    """

    shape: tuple[int, ...]
    mean: float | Array = 0.0
    std: float = 0.0
    bound: float = 0.0
    zero_row: int | None = None
