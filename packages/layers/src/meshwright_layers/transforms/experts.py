"""Mixtures of experts in `prepare`: their weights become linear layers, as the JAX decoder's are already."""

from collections.abc import Callable

from meshwright.experts import GROUPED_KERNEL
from meshwright.modules import linear_sites, walk
from meshwright.preparation import Preparation


def unfuse_experts(preparation: Preparation) -> Callable[[], None]:
    """It acts at once, since the later stages check the plan against the linear layers. No result changes."""
    plan = preparation.plan
    run = preparation.run
    is_sharded = run is not None and run.mesh is not None
    needs_layers = is_sharded or plan.lora is not None or plan.section("quant") is not None
    needs_layers = needs_layers or plan.kernels.grouped_matmul is not None
    if needs_layers and preparation.backend.NAME == "torch":
        from meshwright_layers.models.torch.experts import unfuse

        for path in unfuse(preparation.model):
            preparation.changed(path, "gate, up and down as stacks of linear layers")
    return lambda: None


def name_grouped_kernel(preparation: Preparation) -> Callable[[], None]:
    """It acts once the quantizer and the adapters have replaced the layers."""
    kernel = preparation.plan.kernels.grouped_matmul

    def apply() -> None:
        for site in linear_sites(preparation.model):
            if site.layout.grouped:
                for _, module in walk(site.module):
                    GROUPED_KERNEL.set(module, kernel)

    return apply if kernel else lambda: None
