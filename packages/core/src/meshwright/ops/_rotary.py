"""Rotary position embedding (Su et al., 2021, arXiv:2104.09864)."""

from collections.abc import Iterator

import numpy as np

from meshwright.arrays import Array, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on, in_use

OP = Op(
    "rotary",
    {
        "x": ("batch", "length", "heads", "head_dim"),
        "cos": ("batch", "length", "pairs"),
        "sin": ("batch", "length", "pairs"),
        "output": ("batch", "length", "heads", "head_dim"),
    },
)


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool = False, implementation: str | None = None) -> Array:
    """Rotary position embedding (RoPE): rotate pairs of features. Those beyond 2 * pairs are unchanged.

    Args:
        x: Queries or keys, (batch, length, heads, head_dim).
        cos: The angles' cosines, (length, pairs) or (batch, length, pairs). Keep them in f32.
        sin: Their sines, likewise.
        interleaved: A feature pairs with its neighbour. By default, feature i pairs with i + pairs.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> rotary(np.float32([[[[1, 2, 3]]]]), np.float32([[0]]), np.float32([[1]])).ravel().tolist()
    [-2.0, 1.0, 3.0]
    """
    OP.check_arrays(x, cos, sin)
    if x.ndim != 4 or cos.ndim not in (2, 3) or cos.shape != sin.shape:
        given = f"{tuple(x.shape)}, {tuple(cos.shape)} and {tuple(sin.shape)}"
        raise OP.error(f"x must have 4 axes, and cos and sin one shape of 2 or 3, not {given}.")
    if cos.ndim == 2:
        cos = cos[None]
        sin = sin[None]
    if cos.shape[0] not in (1, x.shape[0]) or cos.shape[1] != x.shape[1] or 2 * cos.shape[2] > x.shape[3]:
        raise OP.error(f"tables of {tuple(cos.shape)} (batch, length, pairs) do not fit x of {tuple(x.shape)}.")
    features = {"interleaved": interleaved, "partial": 2 * cos.shape[2] < x.shape[3]}
    return OP.run(implementation, features, x, cos, sin, interleaved=interleaved)


def reference(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    xp = namespace(x)
    wide = widen(x)
    pairs = cos.shape[-1]
    cos = widen(cos)[:, :, None]
    sin = widen(sin)[:, :, None]
    if interleaved:
        first = wide[..., 0 : 2 * pairs : 2]
        second = wide[..., 1 : 2 * pairs : 2]
    else:
        first = wide[..., :pairs]
        second = wide[..., pairs : 2 * pairs]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        rotated = [xp.reshape(xp.stack(rotated, axis=-1), (*x.shape[:-1], 2 * pairs))]
    return xp.astype(xp.concat([*rotated, wide[..., 2 * pairs :]], axis=-1), x.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    pairs = call.width // 4 if "partial" in call.features else call.width // 2
    angles = normal(16, max(1, pairs))
    arguments = in_use(call, interleaved=True) | {"cos": np.cos(angles), "sin": np.sin(angles)}
    yield Sample(rotary, {"x": normal(1, 16, 3, call.width)}, arguments)
