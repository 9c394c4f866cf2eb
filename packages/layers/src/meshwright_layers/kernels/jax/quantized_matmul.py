"""A quantized matmul that dequantizes in each pass, and saves only codes and scales between them."""

from typing import Any

import jax
from jax import Array

from meshwright import QuantizedArray
from meshwright.arrays.jax import wide_einsum
from meshwright.quantized.jax import delay_dequantization
from meshwright_layers.kernels.jax.linear import linear


@jax.custom_vjp
def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    return linear(x, delay_dequantization(x, weight).dequantize(x.dtype))


def _forward(x: Array, weight: QuantizedArray) -> Any:
    return quantized_matmul(x, weight), weight


def _backward(weight: QuantizedArray, dy: Array) -> Any:
    # Without the barrier, XLA would see the forward pass's dequantization, and keep its result.
    weight, dy = jax.lax.optimization_barrier((weight, dy))
    dense = delay_dequantization(dy, weight).dequantize(dy.dtype)
    dx = wide_einsum("to,oi->ti", dy.reshape(-1, dy.shape[-1]), dense)
    return dx.astype(dy.dtype).reshape(*dy.shape[:-1], weight.in_features), None


quantized_matmul.defvjp(_forward, _backward)
