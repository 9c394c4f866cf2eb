"""Marks a model on a CPU whose linear layers the kernel of `fused_linear` serves.

It does in bf16. Without bf16, `auto` lets it multiply the frozen base of an adapter in 16-bit integers.
"""

from meshwright.accelerators import cpu
from meshwright.interfaces import Policy
from meshwright.kernels.dispatch import has_kernel
from meshwright.modules import linear_sites
from meshwright.modules.keys import FUSED_LINEAR, INT16
from meshwright.preparation import Preparation
from meshwright_quant.precision.choices import Auto


def mark(preparation: Preparation, policy: Policy) -> None:
    is_on_cpu = preparation.backend.kind_of(preparation.device) == "cpu"
    takes_int16 = is_on_cpu and _wants_int16(preparation)
    if not (takes_int16 or (is_on_cpu and policy.compute == "bfloat16")):
        return
    if has_kernel("fused_linear", preparation.backend.NAME, "cpu", policy.compute):
        FUSED_LINEAR.set(preparation.model, True)
        if takes_int16:
            _mark_frozen_layers(preparation)


def _wants_int16(preparation: Preparation) -> bool:
    """Whether the plan allows 16-bit integers, and the CPU gains by them."""
    precision = preparation.plan.precision
    is_allowed = isinstance(precision, Auto) and precision.int16 and preparation.plan.section("lora") is not None
    return is_allowed and cpu.has_fast_int16() and not preparation.has_bf16


def _mark_frozen_layers(preparation: Preparation) -> None:
    model = preparation.model
    parameters = preparation.backend.parameters(model)
    for site in linear_sites(model):
        role = "codes" if "codes" in site.layout.parameters else "weight"
        if not parameters[site.path_of(role)].trainable:
            INT16.set(getattr(site.module, "base", site.module), True)
    INT16.set(model, True)  # The loss sees for itself whether the head trains.
    preparation.changed("", "products with frozen weights in int16")
