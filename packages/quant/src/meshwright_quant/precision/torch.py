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

_16_BIT = (torch.float16, torch.bfloat16)


def check(policy: Policy) -> None:
    """torch has every dtype."""


def set_compute_dtype(model: nn.Module, policy: Policy) -> dict[str, str]:
    """Autocast reaches every module, so none is reported as keeping its dtype."""
    _cast_buffers(model, getattr(torch, policy.params))
    for module in model.modules():
        for name, weight in _spectral_norm_vectors(module).items():
            assign(module, name, module.get_buffer(name).to(weight.dtype))
        if isinstance(module, nn.TransformerEncoderLayer) and getattr(torch, policy.compute) in _16_BIT:
            wrap_forward(module, _without_nested_tensors)
    wrap_forward(model, partial(_under_autocast, policy))
    return {}


def _cast_buffers(model: nn.Module, params_dtype: torch.dtype) -> None:
    """Buffers, such as rotary frequencies, are never narrowed. A batch norm takes only its weights' dtype."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_floating_point() or name.startswith("fp8_"):
                continue
            follows_parameters = name == "dense_like" or getattr(module, "track_running_stats", False)
            if follows_parameters or params_dtype == torch.float64:
                assign(model, join(path, name), buffer.to(params_dtype))
            elif buffer.dtype in _16_BIT:
                assign(model, join(path, name), buffer.float())


def _spectral_norm_vectors(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of either kind of `spectral_norm`, each with the weight whose dtype it must have."""
    candidates: dict[str, Tensor] = {}
    for name, weight in module.named_parameters(recurse=False):
        if isinstance(module, ParametrizationList):
            stems = [f"{index}." for index in range(len(module))]
        elif name.endswith("_orig"):
            stems = [name.removesuffix("_orig")]
        else:
            continue
        candidates |= {f"{stem}_{side}": weight for stem in stems for side in "uv"}
    if not candidates:
        return {}
    return {name: candidates[name] for name, _ in module.named_buffers() if name in candidates}


def _without_nested_tensors(
    layer: nn.Module, forward: Callable[..., Any], /, src: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """An encoder in evaluation drops the padding. Its kernel for such nested tensors takes only one dtype."""
    if not src.is_nested:
        return forward(src, *args, **kwargs)
    lengths = [len(sequence) for sequence in src.unbind()]
    is_padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    kwargs["src_key_padding_mask"] = is_padding.to(src.device)
    padded = forward(src.to_padded_tensor(0.0), *args, **kwargs)
    return torch.nested.as_nested_tensor([sequence[:length] for sequence, length in zip(padded, lengths, strict=True)])


def _under_autocast(policy: Policy, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtype = getattr(torch, policy.compute)
    device = next((parameter.device.type for parameter in model.parameters()), "cpu")
    if device == "meta":
        return forward(*args, **kwargs)
    if policy.params != "float32":
        args, kwargs = cast_tree((args, kwargs), policy.params)
    with torch.autocast(device, dtype) if dtype in _16_BIT else torch.autocast(device, enabled=False):
        result = forward(*args, **kwargs)
    return result if policy.output == policy.compute else cast_tree(result, policy.output)
