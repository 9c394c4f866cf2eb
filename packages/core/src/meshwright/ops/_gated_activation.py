"""The middle of a gated MLP: SwiGLU, GeGLU and ReGLU."""

from collections.abc import Iterator

from meshwright.arrays import Array, namespace, widen
from meshwright.descriptions import Call
from meshwright.errors import suggest
from meshwright.kernels.activations import ACTIVATIONS, activate
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on

OP = Op("gated_activation", {"gate": ("...", "mlp"), "up": ("...", "mlp"), "output": ("...", "mlp")})


def gated_activation(gate: Array, up: Array, *, activation: str = "silu", implementation: str | None = None) -> Array:
    """Gated activation, as in SwiGLU, GeGLU and ReGLU: activation(gate) * up.

    Args:
        gate: The gate projection's output, (..., mlp).
        up: The up projection's output, of the same shape and dtype.
        activation: "silu", "gelu", "gelu_tanh" or "relu".
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> gated_activation(np.float32([-1, 2]), np.float32([3, 3]), activation="relu").tolist()
    [0.0, 6.0]
    """
    OP.check_arrays(gate, up)
    if activation not in ACTIVATIONS:
        raise OP.error(f"there is no activation {activation!r}. {suggest(activation, ACTIVATIONS)}")
    if gate.ndim == 0 or gate.shape != up.shape or gate.dtype != up.dtype:
        given = f"{gate.dtype} {tuple(gate.shape)} and {up.dtype} {tuple(up.shape)}"
        raise OP.error(f"gate and up must have one dtype and one shape with an axis, not {given}.")
    return OP.run(implementation, {activation: True}, gate, up, activation=activation)


def reference(gate: Array, up: Array, *, activation: str) -> Array:
    return namespace(gate).astype(activate(gate, activation) * widen(up), gate.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    (activation,) = call.features & set(ACTIVATIONS)
    inputs = {"gate": normal(3, call.width), "up": normal(3, call.width)}
    yield Sample(gated_activation, inputs, {"activation": activation})
