"""Sets a torch module's compute dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from meshwright.interfaces import Policy
from meshwright.modules import join
from meshwright.modules.torch import assign, wrap_forward
from meshwright_quant.precision.policy import cast_tree

_HALF = torch.float16, torch.bfloat16


def check(policy: Policy) -> None:
    """torch has every dtype."""


def compute_in(model: nn.Module, policy: Policy) -> None:
    params = getattr(torch, policy.params)
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_floating_point() or name.startswith("fp8_"):
                continue
            # Buffers, such as rotary frequencies, are never narrowed. A batch norm takes only its weights' dtype.
            if name == "dense_like" or getattr(module, "track_running_stats", False) or params == torch.float64:
                assign(model, join(path, name), buffer.to(params))
            elif buffer.dtype in _HALF:
                assign(model, join(path, name), buffer.float())
    for module in model.modules():
        for name, weight in _power_iterations(module).items():
            assign(module, name, module.get_buffer(name).to(weight.dtype))
        if isinstance(module, nn.TransformerEncoderLayer) and getattr(torch, policy.compute) in _HALF:
            wrap_forward(module, _with_padding)
    wrap_forward(model, partial(_forward, policy))


def _power_iterations(module: nn.Module) -> dict[str, Tensor]:
    """The vectors of either kind of `spectral_norm`, each with the weight whose dtype it must have."""
    found: dict[str, Tensor] = {}
    for name, weight in module.named_parameters(recurse=False):
        if isinstance(module, ParametrizationList):
            stems = [f"{index}." for index in range(len(module))]
        else:
            stems = [name.removesuffix("_orig")] if name.endswith("_orig") else []
        found |= {f"{stem}_{side}": weight for stem in stems for side in "uv"}
    return {name: found[name] for name, _ in module.named_buffers() if name in found} if found else {}


def _with_padding(layer: nn.Module, forward: Callable[..., Any], /, src: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An encoder in evaluation drops the padding. Its kernel for such nested rows takes only one dtype."""
    if not src.is_nested:
        return forward(src, *args, **kwargs)
    lengths = [len(row) for row in src.unbind()]
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    kwargs["src_key_padding_mask"] = padding.to(src.device)
    rows = forward(src.to_padded_tensor(0.0), *args, **kwargs)
    return torch.nested.as_nested_tensor([row[:length] for row, length in zip(rows, lengths, strict=True)])


def _forward(policy: Policy, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtype = getattr(torch, policy.compute)
    device = next((parameter.device.type for parameter in model.parameters()), "cpu")
    if device == "meta":
        return forward(*args, **kwargs)
    if policy.params != "float32":
        args, kwargs = cast_tree((args, kwargs), policy.params)
    with torch.autocast(device, dtype) if dtype in _HALF else torch.autocast(device, enabled=False):
        result = forward(*args, **kwargs)
    return result if policy.output == policy.compute else cast_tree(result, policy.output)
