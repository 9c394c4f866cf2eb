"""The kernel stage of `prepare`: parts of a model are replaced by ops that compute the same."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from meshwright import Plan, UsageError
from meshwright.kernels.dispatch import find_kernel
from meshwright.modules import linear_sites
from meshwright.preparation import Preparation
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.nn.attention_op import Attending
from meshwright_layers.options import KernelOptions

_log = logging.getLogger("meshwright.layers")
_BEFORE_BUILDING = "from_config", "config", "add_tokens", "context"


@dataclass(frozen=True)
class Swap:
    """A part that could be an op. `apply` is None if it cannot, and `detail` then says why.

    In place of an op, `op` may be the plan's key that it serves.
    """

    name: str
    op: str | None
    detail: str
    apply: Callable[[], None] | None = None


def swap_parts(preparation: Preparation) -> Callable[[], None]:
    plan = preparation.plan
    model = preparation.model
    rate = preparation.plan.model.dropout
    # The dropout rate comes first: an MLP with dropout inside is not the gated activation alone.
    if (
        rate is not None
        and not preparation.half("meshwright_layers.transforms.dropout").set_dropout(model, rate)
        and rate
    ):
        raise UsageError(f"model.dropout = {rate} would do nothing, as this model has no dropout. Remove the key.")
    swaps: list[Swap] = preparation.half(__name__).find_swaps(preparation)
    swaps += import_module(f"{__name__}.own").find_swaps(preparation)
    used = {swap.op for swap in swaps if swap.apply} | ({"quantized_matmul"} if plan.section("quant") else set())
    if plan.kernels.grouped_matmul and any(site.layout.grouped for site in linear_sites(model)):
        used.add("grouped_matmul")
    for key, name in plan.kernels.named().items():
        find_kernel(name, key.removesuffix("_backward"), preparation.backend.NAME).load()
    for setting, (op, lacking) in _needs(plan, model).items():
        if op not in used:
            why = next((f" ({swap.detail})" for swap in swaps if swap.op == op), "")
            raise UsageError(f"{setting} would do nothing: {lacking}{why}. Remove the key.")

    def apply() -> None:
        for swap in swaps:
            if swap.apply is None:
                preparation.left_alone(swap.name, swap.detail)
            else:
                swap.apply()
                preparation.changed(swap.name, swap.detail)

    return apply


def _needs(plan: Plan, model: object) -> dict[str, tuple[str, str]]:
    """For each setting: the swap that serves it, and what is wrong if there is none."""
    needs = {}
    no_op = "the model will not use that op"
    for key, name in plan.kernels.named().items():
        needs[f'kernels.{key} = "{name}"'] = key.removesuffix("_backward").removeprefix("decode_"), no_op
    for op, key in (plan.portable.sized() if plan.portable else {}).items():
        needs[f"portable.{key}"] = op, f"the model will not use the {op} op"
    for key in (key for key, value in plan.attention or () if value is not None):
        needs[f"attention.{key}"] = "attention", "the model will not use the attention op"
    if plan.attention is not None and plan.attention.forget:
        needs["attention.forget"] = "attention.forget", "the model has no causal attention that uses the op"
    if plan.model.mlp_chunk:
        needs["model.mlp_chunk"] = "model.mlp_chunk", "no MLP was found that treats each token alone"
    if DESCRIBED.get(model) is None:
        early = "a model that is built already keeps its own, so load it with meshwright_layers.Pretrained"
        needs |= {f"model.{key}": ("", early) for key in _BEFORE_BUILDING if getattr(plan.model, key)}
        needs |= {"[rotary]": ("[rotary]", early)} if plan.rotary is not None else {}
    return needs


def kernels_of(plan: Plan) -> KernelOptions:
    """The plan's [kernels]. A size in [portable] names that kernel."""
    sized = plan.portable.sized() if plan.portable else {}
    for op, key in sized.items():
        if (name := getattr(plan.kernels, op)) not in (None, "portable"):
            raise UsageError(
                f'portable.{key} is for the portable kernel, and kernels.{op} = "{name}". Remove one. '
                "The sizes of other kernels are triton.tiles and pallas.blocks."
            )
    kernels: KernelOptions = plan.kernels.model_copy(update=dict.fromkeys(sized, "portable"))
    return kernels


def attending_of(plan: Plan) -> Attending:
    kernels = kernels_of(plan)
    return Attending(
        kernels.attention, kernels.attention_backward, kernels.decode_attention, **dict(plan.attention or ())
    )


def check_dense_layers(preparation: Preparation) -> Callable[[], None]:
    """Only once the model is quantized and has its precision does it show whether `kernels.matmul` has a layer left."""

    def warn() -> None:
        layers = [getattr(site.module, "base", site.module) for site in preparation.body_layers()[0]]
        if not any(not hasattr(layer, "codes") and not hasattr(layer, "meshwright_scheme") for layer in layers):
            _log.warning("kernels.matmul has no effect here: every linear layer is quantized, or multiplies in 8 bits.")

    return warn if preparation.plan.kernels.matmul else lambda: None
