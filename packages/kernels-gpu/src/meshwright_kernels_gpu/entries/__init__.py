"""Where dispatch finds each op's function, by the op's name."""

from meshwright_kernels_gpu.kernels.adapters import adapter_gradients
from meshwright_kernels_gpu.kernels.attention import attention
from meshwright_kernels_gpu.kernels.decode_attention import decode_attention
from meshwright_kernels_gpu.kernels.delta_rule import gated_delta_rule
from meshwright_kernels_gpu.kernels.gated_activation import gated_activation
from meshwright_kernels_gpu.kernels.linear_cross_entropy import linear_cross_entropy
from meshwright_kernels_gpu.kernels.matmul import dequantize, grouped_matmul, quantized_matmul, scaled_matmul
from meshwright_kernels_gpu.kernels.norm import norm
from meshwright_kernels_gpu.kernels.rotary import rotary
from meshwright_kernels_gpu.kernels.short_convolution import short_convolution
from meshwright_kernels_gpu.kernels.softmax import softmax

__all__ = [
    "adapter_gradients",
    "attention",
    "decode_attention",
    "dequantize",
    "gated_activation",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "norm",
    "quantized_matmul",
    "rotary",
    "scaled_matmul",
    "short_convolution",
    "softmax",
]
