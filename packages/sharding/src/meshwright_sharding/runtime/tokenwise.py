"""The logical axes of the arguments of the ops that treat each token alone."""

from typing import Any

from meshwright.arrays import Array


def argument_axes(op: str, x: Array, *others: Any) -> list[tuple[Any, ...]] | None:
    """The axes of the leading dimensions of each array argument. The op's result is laid out like the first, `x`."""
    tokens = ("batch", "length", "heads", *[None] * x.ndim)[: x.ndim - 1]
    if op == "decode_attention":
        _, _, _, pages, *sinks = others
        is_paged = pages is not None  # Then any sequence may need any page.
        cache = (None if is_paged else "batch", None, "heads")
        return [("batch", None, "heads"), cache, cache, ("batch",), ("batch",), *[("heads",) for _ in sinks]]
    by_op: dict[str, list[tuple[Any, ...]]] = {
        "gated_activation": [(*tokens, "mlp")] * 2,
        "matmul": [tokens, ()],
        "norm": [tokens, (), ()],
        "rotary": [tokens, tokens[:2], tokens[:2]],
        "quantized_matmul": [tokens, ()],
        "scaled_matmul": [tokens, (), tokens, ()],
        "softmax": [("batch", "heads")] * 2,
    }
    return by_op.get(op)
