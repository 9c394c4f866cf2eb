"""Where dispatch finds each op's function, by the op's name."""

from meshwright_kernels_cpu.kernels.adapters import adapter_gradients
from meshwright_kernels_cpu.kernels.attention import attention
from meshwright_kernels_cpu.kernels.decode_attention import decode_attention
from meshwright_kernels_cpu.kernels.fused_linear import fused_linear, fused_linear_backward, weight_gradient
from meshwright_kernels_cpu.kernels.gated_activation import gated_activation
from meshwright_kernels_cpu.kernels.gated_delta_rule import gated_delta_rule
from meshwright_kernels_cpu.kernels.linear_cross_entropy import linear_cross_entropy
from meshwright_kernels_cpu.kernels.matmul import dequantize, quantized_matmul
from meshwright_kernels_cpu.kernels.norm import norm
from meshwright_kernels_cpu.kernels.quantize import quantize
from meshwright_kernels_cpu.kernels.rotary import rotary
from meshwright_kernels_cpu.kernels.short_convolution import short_convolution

__all__ = [
    "adapter_gradients",
    "attention",
    "decode_attention",
    "dequantize",
    "fused_linear",
    "fused_linear_backward",
    "gated_activation",
    "gated_delta_rule",
    "linear_cross_entropy",
    "norm",
    "quantize",
    "quantized_matmul",
    "rotary",
    "short_convolution",
    "weight_gradient",
]
