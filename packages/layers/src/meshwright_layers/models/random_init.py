"""How a tensor of a model that starts from a config is drawn."""

from dataclasses import dataclass

from meshwright.arrays import Array


@dataclass(frozen=True, eq=False)
class RandomInit:
    """`mean`, plus a normal of `std` or a uniform within `bound`. The mean may be the whole tensor."""

    shape: tuple[int, ...]
    mean: float | Array = 0.0
    std: float = 0.0
    bound: float = 0.0
    zero_row: int | None = None
