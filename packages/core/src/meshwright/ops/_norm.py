"""RMSNorm and LayerNorm."""

from collections.abc import Iterator

from meshwright.arrays import Array, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on, in_use

OP = Op("norm", {"x": ("...", "embed"), "weight": ("embed",), "bias": ("embed",), "output": ("...", "embed")})


def norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    kind: str = "rmsnorm",
    eps: float = 1e-6,
    zero_centered: bool = False,
    implementation: str | None = None,
) -> Array:
    """RMSNorm or LayerNorm over the last axis: x / sqrt(mean(x²) + eps) * weight + bias, in the dtype of `x`.

    Args:
        x: (..., embed).
        weight: (embed,), or None.
        bias: (embed,), or None.
        kind: "rmsnorm", or "layernorm", which subtracts the mean first.
        eps: Added to the mean square.
        zero_centered: The factor is 1 + weight, as in Gemma.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> norm(np.float32([1, 5]), kind="layernorm", eps=0).tolist()
    [-1.0, 1.0]
    """
    OP.check_arrays(x, weight, bias)
    if kind not in ("rmsnorm", "layernorm"):
        raise OP.error(f'kind must be "rmsnorm" or "layernorm", not {kind!r}.')
    if x.ndim == 0 or eps < 0 or (zero_centered and weight is None):
        raise OP.error("x needs an axis, eps must not be negative, and zero_centered needs a weight.")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and tuple(vector.shape) != (x.shape[-1],):
            raise OP.error(f"{name} must have shape {(x.shape[-1],)}, not {tuple(vector.shape)}.")
    features = {kind: True, "weight": weight is not None, "bias": bias is not None, "zero_centered": zero_centered}
    return OP.run(implementation, features, x, weight, bias, kind=kind, eps=eps, zero_centered=zero_centered)


def reference(
    x: Array, weight: Array | None, bias: Array | None, *, kind: str, eps: float, zero_centered: bool
) -> Array:
    xp = namespace(x)
    y = widen(x)
    if kind == "layernorm":
        y = y - xp.mean(y, axis=-1, keepdims=True)
    y = y / xp.sqrt(xp.mean(y * y, axis=-1, keepdims=True) + eps)
    if weight is not None:
        y = y * (widen(weight) + 1 if zero_centered else widen(weight))
    if bias is not None:
        y = y + widen(bias)
    return xp.astype(y, x.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    inputs = {"x": normal(16, call.width)} | in_use(call, weight=normal(call.width), bias=normal(call.width))
    kind = "layernorm" if "layernorm" in call.features else "rmsnorm"
    yield Sample(norm, inputs, in_use(call, zero_centered=True) | {"kind": kind})
