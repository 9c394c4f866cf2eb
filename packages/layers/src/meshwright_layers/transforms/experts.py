"""Mixtures of experts (MoE) in `prepare`: their weights become linear layers, as the JAX decoder's are already."""

from collections.abc import Callable

from meshwright.experts import GROUPED_KERNEL
from meshwright.modules import linear_sites, walk
from meshwright.preparation import Preparation


def unfuse_experts(preparation: Preparation) -> Callable[[], None]:
    """Turn transformers' fused expert tensors into stacks of linear layers. No result changes.

    It acts at once, since the later stages check the plan against the linear layers.
    """
    plan = preparation.plan
    needs_linear_layers = (
        (preparation.run is not None and preparation.run.mesh is not None)
        or plan.lora is not None
        or plan.section("quant") is not None
        or plan.kernels.grouped_matmul is not None
    )
    if needs_linear_layers and preparation.backend.NAME == "torch":
        from meshwright_layers.models.torch.experts import unfuse

        for path in unfuse(preparation.model):
            preparation.changed(path, "the experts as stacks of linear layers")
    return lambda: None


def set_grouped_kernel(preparation: Preparation) -> Callable[[], None]:
    """Tell the experts' layers `kernels.grouped_matmul`, once the quantizer and the adapters have replaced them."""
    kernel = preparation.plan.kernels.grouped_matmul
    if not kernel:
        return lambda: None

    def apply() -> None:
        for site in linear_sites(preparation.model):
            if site.layout.grouped:
                for _, module in walk(site.module):
                    GROUPED_KERNEL.set(module, kernel)

    return apply
