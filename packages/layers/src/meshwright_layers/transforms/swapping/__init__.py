"""The kernel stage of `prepare`: modules of a model are swapped for ops that compute the same."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from meshwright import Plan, UsageError
from meshwright.kernels.dispatch import find_kernel
from meshwright.modules import Module, linear_sites
from meshwright.modules.keys import Key
from meshwright.preparation import Preparation
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.transforms.dropout import set_model_dropout
from meshwright_layers.transforms.swapping import builtin_layers
from meshwright_layers.transforms.swapping.swap import Swap, portable_keys

_log = logging.getLogger("meshwright.layers")
# The keys of [model] that act before the model is built.
_BUILD_KEYS = "from_config", "config", "add_tokens", "context"
# meshwright-quant sets this on a layer whose dense weight trains through a rounding.
_SCHEME = Key[object]("scheme")


class Backend(Protocol):
    """How a framework finds what can be swapped."""

    def find_swaps(self, preparation: Preparation, /) -> list[Swap]: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


class _Requirement(NamedTuple):
    """A plan's `setting` has an effect only through a swap for `op`. `problem` says what is wrong if there is none."""

    setting: str
    op: str
    problem: str


def swap_modules(preparation: Preparation) -> Callable[[], None]:
    plan = preparation.plan
    framework = preparation.backend.NAME
    # The dropout rate comes first: an MLP with dropout inside is not the gated activation alone.
    if plan.model.dropout is not None:
        set_model_dropout(preparation.model, plan.model.dropout)
    swaps = backend(framework).find_swaps(preparation) + builtin_layers.find_swaps(preparation)
    for key, name in plan.kernels.named().items():
        find_kernel(name, key.removesuffix("_backward"), framework).load()
    _refuse_idle_settings(plan, preparation.model, swaps)

    def apply() -> None:
        for swap in swaps:
            if swap.apply is None:
                preparation.left_alone(swap.name, swap.detail)
            else:
                swap.apply()
                preparation.changed(swap.name, swap.detail)

    return apply


def check_dense_layers(preparation: Preparation) -> Callable[[], None]:
    """Warn if `kernels.matmul` has no layer left. That shows only once the model is quantized and has its precision."""
    if not preparation.plan.kernels.matmul:
        return lambda: None

    def warn() -> None:
        sites, _ = preparation.body_layers()
        layers = [getattr(site.module, "base", site.module) for site in sites]
        if all(hasattr(layer, "codes") or _SCHEME.get(layer) is not None for layer in layers):
            _log.warning("kernels.matmul has no effect here: every linear layer is quantized, or multiplies in 8 bits.")

    return warn


def _refuse_idle_settings(plan: Plan, model: Module, swaps: list[Swap]) -> None:
    used_ops = {swap.op for swap in swaps if swap.apply}
    if plan.section("quant"):
        used_ops.add("quantized_matmul")
    if plan.kernels.grouped_matmul and any(site.layout.grouped for site in linear_sites(model)):
        used_ops.add("grouped_matmul")
    for setting, op, problem in _requirements(plan, model):
        if op not in used_ops:
            reason = next((f" ({swap.detail})" for swap in swaps if swap.op == op), "")
            raise UsageError(f"{setting} would do nothing: {problem}{reason}. Remove the key.")


def _requirements(plan: Plan, model: Module) -> Iterator[_Requirement]:
    for key, name in plan.kernels.named().items():
        op = key.removesuffix("_backward").removeprefix("decode_")
        yield _Requirement(f'kernels.{key} = "{name}"', op, "the model will not use that op")
    for op, key in portable_keys(plan).items():
        yield _Requirement(f"portable.{key}", op, f"the model will not use the {op} op")
    for key, value in plan.attention or ():
        if value is None:
            continue
        if key == "forget":
            yield _Requirement(
                "attention.forget", "attention.forget", "the model has no causal attention that uses the op"
            )
        else:
            yield _Requirement(f"attention.{key}", "attention", "the model will not use the attention op")
    if plan.model.mlp_chunk:
        yield _Requirement("model.mlp_chunk", "model.mlp_chunk", "no MLP was found that treats each token alone")
    if DESCRIBED.get(model) is None:
        too_late = "a model that is built already keeps its own, so load it with meshwright_layers.Pretrained"
        for key in _BUILD_KEYS:
            if getattr(plan.model, key):
                yield _Requirement(f"model.{key}", "", too_late)  # No swap serves these.
        if plan.rotary is not None:
            yield _Requirement("[rotary]", "[rotary]", too_late)
