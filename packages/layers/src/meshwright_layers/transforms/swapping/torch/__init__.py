"""Finds what can be swapped in a torch module, by trying each part on synthetic weights."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.arrays.torch import is_transformed
from meshwright.modules.torch import fingerprint, wrap_forward
from meshwright.preparation import Preparation
from meshwright_layers.models.torch.proxy import probing
from meshwright_layers.nn.transformer import Part
from meshwright_layers.options import KernelOptions
from meshwright_layers.transforms.swapping import Swap, kernels_of
from meshwright_layers.transforms.swapping.torch import chunking, mlp, norm
from meshwright_layers.transforms.swapping.torch.effects import EffectError, Premises, premises_of
from meshwright_layers.transforms.swapping.torch.kernel import Kernel


def find_swaps(preparation: Preparation) -> list[Swap]:
    model = preparation.model
    kernels = kernels_of(preparation.plan)
    is_language_model = "transformers" in sys.modules and _is_language_model(model)
    with probing():
        # A language model's fused attention has no second derivative, with our kernels or with torch's.
        swaps = _parts(model, kernels, twice=not is_language_model) if kernels.swap else []
        swaps += chunking.find_swaps(preparation) if preparation.plan.model.mlp_chunk else []
        if is_language_model:
            from meshwright_layers.transforms.swapping.torch.language_model import find_swaps as whole_model

            swaps += whole_model(preparation)
    return swaps


def _is_language_model(model: Any) -> bool:
    if not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return False
    predicts = model.can_generate() or type(model).__name__.endswith(("CausalLM", "LMHeadModel"))
    return bool(predicts and not getattr(model.config, "is_encoder_decoder", False))


def _parts(model: nn.Module, kernels: KernelOptions, *, twice: bool) -> list[Swap]:
    swaps = []
    probed = {}
    for name, module in model.named_modules():
        for op, part in (("norm", norm), ("gated_activation", mlp)):
            if isinstance(module, Part) or not part.is_candidate(module):
                continue
            try:
                premises = premises_of(module)
            except EffectError as effect:
                swaps.append(Swap(name, op, f"may do more than the {op} op: its forward {effect}"))
                continue
            if (key := (op, fingerprint(module), premises.constants)) not in probed:
                probed[key] = part.probe(module)
            if (found := probed[key]) is None:
                swaps.append(Swap(name, op, f"does not compute the {op} op"))
            else:
                forward = partial(_forward, premises, partial(found.forward, Kernel(getattr(kernels, op), twice)))
                swaps.append(Swap(name, op, str(found), partial(wrap_forward, module, forward)))
    return swaps


def _forward(
    premises: Premises,
    swapped: Callable[..., Any],
    module: nn.Module,
    former: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The op, for as long as the module is as it was probed."""
    (x,) = (*args, *kwargs.values())
    if isinstance(x, Tensor) and not (x.is_nested or is_transformed()) and premises.hold(module):
        return swapped(module, x)
    return former(*args, **kwargs)
