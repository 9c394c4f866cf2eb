"""Offload of the state to the host's memory, or to a disk. PyTorch's offload to memory is FSDP2's own."""

import logging
from collections.abc import Callable

from meshwright import Plan, UsageError
from meshwright.preparation import Preparation
from meshwright_sharding.inventory import Part, Weight

_log = logging.getLogger("meshwright.sharding")

# They take a whole matrix's, or a whole stack's, statistics.
_TENSORWISE_OPTIMIZERS = ("adafactor", "muon")


def offload_in_jax(preparation: Preparation) -> Callable[[], None]:
    """The transform: checks the plan, and returns the function that moves the layers' matrices to the host."""
    plan = preparation.plan
    is_on_cpu = preparation.backend.kind_of(preparation.device) == "cpu"
    if plan.sharding.offload and plan.sharding.offload_folder is None and is_on_cpu:
        _log.warning("On a CPU, sharding.offload frees no memory. sharding.offload_folder does.")
    if not plan.sharding.offloads or preparation.backend.NAME != "jax":
        return lambda: None
    obstacles = {
        "several devices, where mesh.fsdp shards the state": getattr(preparation.run, "mesh", None) is not None,
        "a model that Pretrained has not opened": not getattr(preparation.model, "fetches_offloaded_layers", False),
        "lora.dora": getattr(plan.section("lora"), "dora", False),
        "an online objective": getattr(plan.section("objective"), "example", None) == "prompt",
        "this optimizer": getattr(plan.section("optimizer"), "name", None) in _TENSORWISE_OPTIMIZERS,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise UsageError(
                f'In JAX, offload does not work with {obstacle}. Do without one, or use framework = "torch".'
            )
    from . import jax

    return jax.prepare_offload(preparation)


def is_offloaded_in_jax(weight: Weight, part: Part, plan: Plan) -> bool:
    """The layers' matrices are, but for those that train under [lora]."""
    is_matrix = len(part.shape) - len(weight.stack) > 1
    return weight.stacked_layers > 0 and is_matrix and not (part.trainable and plan.section("lora") is not None)
