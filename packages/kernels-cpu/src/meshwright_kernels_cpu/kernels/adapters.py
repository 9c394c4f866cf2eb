"""The narrow products in the backward pass of low-rank adapters, which read A and B as they are stored."""

from collections.abc import Sequence

from meshwright.arrays import Array
from meshwright_kernels_cpu.launching import Output, launch


def adapter_gradients(low: Array, x: Array, dx: Array, *layers: Array, scales: Sequence[float]) -> tuple[Array, ...]:
    parameters = [it for place, it in enumerate(layers) if place % 3]
    outputs = [Output(it.shape, it.dtype) for it in (x, *parameters)]
    return tuple(launch("adapter_gradients", (low, x, dx, *layers), outputs, len(scales), *scales))
