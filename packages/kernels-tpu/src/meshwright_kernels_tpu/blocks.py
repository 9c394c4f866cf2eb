"""How much of its arrays a kernel holds in VMEM at a time."""

from collections.abc import Callable, Mapping

LANES = 128

#: The largest blocks that each kernel takes by itself.
USUAL = {
    "attention_forward": {"queries": 1024, "keys": 512},
    "attention_backward": {"queries": 512, "keys": 512},
    "decode_attention": {"keys": 1024},
    "matmul": {"m": 1024, "k": 1024, "n": 1024},
    "quantized_matmul": {"m": 1024, "k": 1024, "n": 512},
    "grouped_matmul": {"m": 512, "k": 1024, "n": 1024},
}

#: What the plan has set, by kernel and size.
settings: dict[str, dict[str, int]] = {}


def choose(kernel: str, room: int, needs: Callable[..., int]) -> dict[str, int]:
    """The plan's sizes, and the usual others, of which the largest is halved until `needs(**sizes)` bytes fit."""
    given: Mapping[str, int] = settings.get(kernel, {})
    sizes = {**USUAL[kernel], **given}
    while needs(**sizes) > room and (free := [key for key in sizes if key not in given and sizes[key] > LANES]):
        sizes[max(free, key=sizes.__getitem__)] //= 2
    return sizes


def fitted(size: int, most: int, unit: int = LANES) -> int:
    """A block of whole units for an axis of that size: one that divides it if any is large, or else an even share."""
    units = max(1, ceil_div(size, unit))
    most = max(1, most // unit)
    dividing = (count for count in range(most, most // 2, -1) if units % count == 0)
    return unit * next(dividing, ceil_div(units, ceil_div(units, most)))


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def rounded_up(size: int, block: int) -> int:
    return ceil_div(size, block) * block
