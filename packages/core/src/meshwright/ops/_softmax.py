"""Scaled, masked softmax, for those who build attention from its parts."""

import math
from collections.abc import Iterator

from meshwright.arrays import Array, dtype_name, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on, in_use
from meshwright.kernels.masks import visible

_AXES = ("batch", "heads", "length", "kv_length")
OP = Op("softmax", {"x": _AXES, "mask": _AXES, "output": _AXES})


def softmax(
    x: Array, *, scale: float = 1.0, mask: Array | None = None, causal: bool = False, implementation: str | None = None
) -> Array:
    """Masked softmax: softmax(scale * x) over the keys that each query may see. One that sees none gives zeros.

    Args:
        x: (batch, heads, queries, keys), or its last axes.
        scale: Multiplies the scores.
        mask: Booleans that broadcast to `x`; True may attend.
        causal: A query sees no later key. The last query and the last key align.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> softmax(np.zeros((3, 2), np.float32), causal=True).tolist()
    [[0.0, 0.0], [1.0, 0.0], [0.5, 0.5]]
    """
    OP.check_arrays(x, mask)
    if not 1 <= x.ndim <= 4 or x.shape[-1] == 0:
        raise OP.error(f"x must have one to four axes, and at least one key, not the shape {tuple(x.shape)}.")
    scores = x.reshape((1,) * (4 - x.ndim) + tuple(x.shape))
    if mask is not None:
        if dtype_name(mask) != "bool":
            raise OP.error(f"mask must be boolean, not {dtype_name(mask)}. Add an additive mask to x.")
        mask = OP.broadcastable("mask", mask, tuple(scores.shape))
    features = {"mask": mask is not None, "causal": causal}
    return OP.run(implementation, features, scores, mask, scale=scale, causal=causal).reshape(x.shape)


def reference(x: Array, mask: Array | None, *, scale: float, causal: bool) -> Array:
    xp = namespace(x)
    scores = widen(x) * scale
    queries, keys = (xp.arange(size, device=xp.device_of(x)) for size in x.shape[2:])
    queries = queries + (x.shape[3] - x.shape[2])
    seen = visible(queries, keys, causal=causal, mask=mask, window=None, segment_ids=None, kv_segment_ids=None)
    if seen is not None:
        scores = xp.where(seen, scores, -math.inf)
    row_max = xp.stop_gradient(xp.max(scores, axis=-1, keepdims=True))
    weights = xp.exp(scores - xp.where(row_max == -math.inf, 0.0, row_max))
    total = xp.where(row_max == -math.inf, 1.0, xp.sum(weights, axis=-1, keepdims=True))
    return xp.astype(weights / total, x.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    arguments = in_use(call, causal=True, mask=normal(3, call.width) > -1)
    yield Sample(softmax, {"x": normal(3, call.width)}, arguments | {"scale": 0.5})
