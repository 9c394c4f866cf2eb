"""One product for each expert that has rows."""

import torch
from torch import Tensor

from meshwright import QuantizedArray
from meshwright_layers.kernels.torch.quantized_matmul import quantized_matmul


def grouped_matmul(x: Tensor, weight: Tensor | QuantizedArray, sizes: Tensor) -> Tensor:
    counts = sizes.tolist()
    *groups, rest = x.split([*counts, x.shape[0] - sum(counts)])
    # With no rows at all, one empty product keeps the weight and the input in the graph.
    used = [i for i, count in enumerate(counts) if count] or [0]
    if isinstance(weight, QuantizedArray):
        parts = [{role: part[i] for role, part in weight.parts().items()} for i in used]
        each = (QuantizedArray.from_parts(own, weight.in_features, weight.quantizer) for own in parts)
        products = [quantized_matmul(groups[i], expert) for i, expert in zip(used, each, strict=True)]
    else:
        experts = weight.to(x.dtype).unbind()
        products = [groups[i] @ experts[i].T for i in used]
    return torch.cat([*products, x.new_zeros((rest.shape[0], weight.shape[1]))])
