"""The matmul of a dense layer."""

from collections.abc import Iterator

from meshwright.arrays import Array, framework_of, namespace, widen
from meshwright.arrays.stacks import layer_of, layers_of_stacks
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use

OP = Op("matmul", {"x": ("...", "in"), "weight": ("out", "in"), "output": ("...", "out")})


def matmul(x: Array, weight: Array, *, transposed: bool = False, implementation: str | None = None) -> Array:
    """The matmul of a dense layer: x @ weight.T.

    Args:
        x: (..., in).
        weight: (out, in). It is cast to the dtype of `x`.
        transposed: The weight is (in, out), and the result x @ weight.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> matmul(np.float32([1, 2]), np.float32([[3, 4]])).tolist()
    [11.0]
    """
    OP.check_arrays(x, weight)
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[0 if transposed else 1]:
        wanted = "(in, out)" if transposed else "(out, in)"
        given = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise OP.error(f"x must be (..., in) and the weight {wanted}, not {given}.")
    is_stacked = framework_of(x) == "jax" and layer_of(weight) is not None
    return OP.run(implementation, {"transposed": transposed, "stacked": is_stacked}, x, weight, transposed=transposed)


def reference(x: Array, weight: Array, *, transposed: bool) -> Array:
    xp = namespace(x)
    dense = widen(xp.astype(weight, x.dtype))
    return xp.astype(widen(x) @ (dense if transposed else dense.T), x.dtype)


def _matmul_in_a_stack(x: Array, stack: Array, implementation: str | None = None) -> Array:
    weight = stack[1]
    with layers_of_stacks([weight], [stack], namespace(x).asarray(1)):
        return matmul(x, weight, implementation=implementation)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    if "stacked" in call.features:
        yield Sample(_matmul_in_a_stack, {}, {"x": normal(5, call.width), "stack": normal(3, 80, call.width)})
        return
    weight = normal(call.width, 80) if "transposed" in call.features else normal(80, call.width)
    yield Sample(matmul, {"x": normal(LENGTH, call.width), "weight": weight}, in_use(call, transposed=True))
