"""The same functions, with their custom ops defined."""

from meshwright.kernels.custom_vjp.torch import define_ops
from meshwright_kernels_gpu.entries import *  # noqa: F403
from meshwright_kernels_gpu.launching import in_mode

define_ops("meshwright_kernels_gpu.kernels", lambda: in_mode(instead=lambda *_: None))
