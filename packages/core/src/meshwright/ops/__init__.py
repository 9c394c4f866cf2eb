"""Ops: each has a contract, a dense reference, and the kernels that plugins register.

Ops take NumPy, torch or JAX arrays and answer in kind. They compute in their inputs' dtype, whatever
autocast says, and accumulate in f32 or wider. `implementation=None` takes the best kernel that can
serve the call; a name takes that kernel or raises with its reason.
"""

from meshwright.ops._adapter_gradients import adapter_gradients
from meshwright.ops._attention import attention
from meshwright.ops._decode_attention import decode_attention
from meshwright.ops._fused_linear import fused_linear
from meshwright.ops._fused_linear_backward import fused_linear_backward
from meshwright.ops._gated_activation import gated_activation
from meshwright.ops._gated_delta_rule import gated_delta_rule
from meshwright.ops._grouped_matmul import grouped_matmul
from meshwright.ops._linear_cross_entropy import linear_cross_entropy
from meshwright.ops._matmul import matmul
from meshwright.ops._norm import norm
from meshwright.ops._quantized_matmul import quantized_matmul
from meshwright.ops._rotary import rotary
from meshwright.ops._scaled_matmul import scaled_matmul
from meshwright.ops._short_convolution import short_convolution
from meshwright.ops._softmax import softmax
from meshwright.ops._weight_gradient import weight_gradient

__all__ = [
    "adapter_gradients",
    "attention",
    "decode_attention",
    "fused_linear",
    "fused_linear_backward",
    "gated_activation",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "matmul",
    "norm",
    "quantized_matmul",
    "rotary",
    "scaled_matmul",
    "short_convolution",
    "softmax",
    "weight_gradient",
]
