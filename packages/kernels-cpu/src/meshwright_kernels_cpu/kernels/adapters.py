"""The narrow matmuls in the backward pass of low-rank adapters, which read A and B as they are stored."""

from collections.abc import Sequence

from meshwright.arrays import Array
from meshwright_kernels_cpu.kernels.inputs import as_constants
from meshwright_kernels_cpu.launching import Output, launch


def adapter_gradients(low: Array, x: Array, dx: Array, *layers: Array, scales: Sequence[float]) -> tuple[Array, ...]:
    """`layers` has each adapter's `grad_output`, A and B in turn. Returns the gradients of x, and of each A and B."""
    parameters = [array for index, array in enumerate(layers) if index % 3]
    outputs = [Output(array.shape, array.dtype) for array in (x, *parameters)]
    return tuple(launch("adapter_gradients", as_constants((low, x, dx, *layers)), outputs, len(scales), *scales))
