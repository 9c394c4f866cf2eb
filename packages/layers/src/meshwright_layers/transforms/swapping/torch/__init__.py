"""Finds what can be swapped in a torch module, by probing each submodule on synthetic weights."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.arrays.torch import is_transformed
from meshwright.modules import LABELS
from meshwright.modules.torch import fingerprint, wrap_forward
from meshwright.preparation import Preparation
from meshwright_layers.models.torch.proxy import probing
from meshwright_layers.nn.transformer import Part
from meshwright_layers.options import KernelOptions
from meshwright_layers.transforms.swapping.swap import Swap, kernels_of
from meshwright_layers.transforms.swapping.torch import chunking, mlp, norm
from meshwright_layers.transforms.swapping.torch.effects import Assumptions, EffectError, assumptions_of
from meshwright_layers.transforms.swapping.torch.kernel import Kernel


def find_swaps(preparation: Preparation) -> list[Swap]:
    model = preparation.model
    kernels = kernels_of(preparation.plan)
    is_language_model = _is_language_model(model)
    swaps = []
    with probing():
        if kernels.swap:
            # A language model's fused attention has no second derivative, with our kernels or with torch's.
            swaps += _norm_and_mlp_swaps(model, kernels, has_second_derivative=not is_language_model)
        if preparation.plan.model.mlp_chunk:
            swaps += chunking.find_swaps(preparation)
        if is_language_model:
            from meshwright_layers.transforms.swapping.torch import language_model  # It imports transformers.

            swaps += language_model.find_swaps(preparation)
    return swaps


def _is_language_model(model: Any) -> bool:
    if "transformers" not in sys.modules or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return False
    if LABELS.own(model) is not None:  # A scorer is probed as one.
        return True
    predicts_tokens = model.can_generate() or type(model).__name__.endswith(("CausalLM", "LMHeadModel"))
    return bool(predicts_tokens and not getattr(model.config, "is_encoder_decoder", False))


def _norm_and_mlp_swaps(model: nn.Module, kernels: KernelOptions, *, has_second_derivative: bool) -> list[Swap]:
    swaps = []
    matches = {}  # Modules that are alike are probed once.
    for path, module in model.named_modules():
        if isinstance(module, Part):
            continue
        for op, prober in (("norm", norm), ("gated_activation", mlp)):
            if not prober.is_candidate(module):
                continue
            try:
                assumptions = assumptions_of(module)
            except EffectError as effect:
                swaps.append(Swap(path, op, f"may do more than the {op} op: its forward {effect}"))
                continue
            key = (op, fingerprint(module), assumptions.constants)
            if key not in matches:
                matches[key] = prober.probe(module)
            match = matches[key]
            if match is None:
                swaps.append(Swap(path, op, f"does not compute the {op} op"))
                continue
            kernel = Kernel(getattr(kernels, op), has_second_derivative)
            forward = partial(_guarded_forward, assumptions, partial(match.forward, kernel))
            swaps.append(Swap(path, op, str(match), partial(wrap_forward, module, forward)))
    return swaps


def _guarded_forward(
    assumptions: Assumptions,
    op_forward: Callable[..., Any],
    module: nn.Module,
    original_forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls the op for as long as the module is as it was probed."""
    inputs = (*args, *kwargs.values())
    are_in_order = len(kwargs) < 2
    are_dense = all(isinstance(x, Tensor) and not x.is_nested for x in inputs)
    if are_in_order and are_dense and not is_transformed() and assumptions.hold(module):
        return op_forward(module, *inputs)
    return original_forward(*args, **kwargs)
