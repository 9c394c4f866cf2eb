"""Grouped matmul, as one matmul for each expert that has tokens."""

import torch
from torch import Tensor

from meshwright import QuantizedArray
from meshwright_layers.kernels.torch.quantized_matmul import quantized_matmul


def grouped_matmul(x: Tensor, weight: Tensor | QuantizedArray, sizes: Tensor) -> Tensor:
    counts = sizes.tolist()
    *groups, padding = x.split([*counts, x.shape[0] - sum(counts)])
    # With no tokens at all, one empty matmul keeps the weight and the input in the graph.
    used = [i for i, count in enumerate(counts) if count] or [0]
    if isinstance(weight, QuantizedArray):
        quantized = [_quantized_expert(weight, i) for i in used]
        outputs = [quantized_matmul(groups[i], expert) for i, expert in zip(used, quantized, strict=True)]
    else:
        experts = weight.to(x.dtype).unbind()
        outputs = [groups[i] @ experts[i].T for i in used]
    return torch.cat([*outputs, x.new_zeros((padding.shape[0], weight.shape[1]))])


def _quantized_expert(weight: QuantizedArray, index: int) -> QuantizedArray:
    arrays = {role: array[index] for role, array in weight.parts().items()}
    return QuantizedArray.from_parts(arrays, weight.in_features, weight.quantizer)
