"""The logical axes of the arguments of the ops that treat each token alone."""

from typing import Any

from meshwright.arrays import Array


def axes_of(op: str, x: Array) -> list[tuple[Any, ...]] | None:
    """For the leading dimensions of each array argument, of which the first is `x`. The result is like `x`."""
    tokens = ("batch", "length", "heads", *[None] * x.ndim)[: x.ndim - 1]
    if op == "gated_activation":
        return [(*tokens, "mlp")] * 2
    return {"norm": [tokens, (), ()], "rotary": [tokens, tokens[:2], tokens[:2]], "quantized_matmul": [tokens, ()]}.get(
        op
    )
