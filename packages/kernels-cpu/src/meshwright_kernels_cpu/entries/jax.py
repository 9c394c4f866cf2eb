"""The same functions and the dense matmul."""

from meshwright_kernels_cpu.entries import *  # noqa: F403
from meshwright_kernels_cpu.kernels.dense_matmul.jax import matmul as matmul
