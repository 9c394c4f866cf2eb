"""Block sizes: how much of its arrays a kernel holds in VMEM at a time."""

from collections.abc import Callable, Mapping

#: The width of a vector register, of which blocks are multiples.
LANES = 128

#: The largest blocks that each kernel takes by itself.
DEFAULT_BLOCKS = {
    "attention_forward": {"queries": 1024, "keys": 512},
    "attention_backward": {"queries": 512, "keys": 512},
    "decode_attention": {"keys": 1024},
    "matmul": {"m": 1024, "k": 1024, "n": 1024},
    "quantized_matmul": {"m": 1024, "k": 1024, "n": 512},
    "grouped_matmul": {"m": 512, "k": 1024, "n": 1024},
}

#: What the plan has set, by kernel and size.
settings: dict[str, dict[str, int]] = {}


def choose(kernel: str, budget: int, bytes_needed: Callable[..., int]) -> dict[str, int]:
    """A kernel's block sizes: the plan's, and defaults for the rest.

    The largest of those defaults is halved until `bytes_needed(**sizes)` is within the budget, or none can be.
    """
    from_plan: Mapping[str, int] = settings.get(kernel, {})
    sizes = {**DEFAULT_BLOCKS[kernel], **from_plan}
    while bytes_needed(**sizes) > budget:
        shrinkable = [key for key in sizes if key not in from_plan and sizes[key] > LANES]
        if not shrinkable:
            break
        largest = max(shrinkable, key=sizes.__getitem__)
        sizes[largest] //= 2
    return sizes


def fit_block(size: int, max_block: int, unit: int = LANES) -> int:
    """A block of whole units for an axis of that size: one that divides it if any is large, or else an even share."""
    units = max(1, ceil_div(size, unit))
    max_units = max(1, max_block // unit)
    for count in range(max_units, max_units // 2, -1):
        if units % count == 0:
            return unit * count
    blocks = ceil_div(units, max_units)
    return unit * ceil_div(units, blocks)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def rounded_up(size: int, block: int) -> int:
    return ceil_div(size, block) * block
