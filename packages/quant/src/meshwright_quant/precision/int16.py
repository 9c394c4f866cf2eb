"""`auto` on a CPU without bf16: the frozen base of an adapter multiplies in 16-bit integers."""

from meshwright.accelerators import cpu
from meshwright.descriptions import Call
from meshwright.kernels.dispatch import select_kernel
from meshwright.modules import linear_sites
from meshwright.modules.keys import INT16
from meshwright.preparation import Preparation
from meshwright_quant.precision.choices import Auto


def is_faster(preparation: Preparation) -> bool:
    """Whether the plan allows them, and the device and a kernel gain by them."""
    precision = preparation.plan.precision
    is_allowed = isinstance(precision, Auto) and precision.int16 and preparation.plan.section("lora") is not None
    is_on_cpu = preparation.backend.kind_of(preparation.device) == "cpu"
    if not (is_allowed and is_on_cpu and cpu.has_fast_int16()) or preparation.has_bf16:
        return False
    call = Call("int16_matmul", preparation.backend.NAME, "cpu", "float32", 64, frozenset())
    return bool(select_kernel(call, timed=False).entry.description.name != "reference")


def mark_frozen_layers(preparation: Preparation) -> None:
    model = preparation.model
    parameters = preparation.backend.parameters(model)
    for site in linear_sites(model):
        role = "codes" if "codes" in site.layout.parameters else "weight"
        if not parameters[site.path_of(role)].trainable:
            INT16.set(getattr(site.module, "base", site.module), True)
    INT16.set(model, True)  # The loss sees for itself whether the head trains.
    preparation.changed("", "products with frozen weights in int16")
