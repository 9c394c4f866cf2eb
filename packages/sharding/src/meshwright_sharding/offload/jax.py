"""Offload in JAX: the decoder's matrices become `Offloaded`, and it fetches each layer's in its turn."""

from collections.abc import Callable

from meshwright.files.host_arrays import Host
from meshwright.modules.jax import variable
from meshwright.modules.jax.offloaded import Offloaded
from meshwright.preparation import Preparation
from meshwright_sharding.inventory import Inventory
from meshwright_sharding.offload import is_offloaded_in_jax


def prepare_offload(preparation: Preparation) -> Callable[[], None]:
    plan = preparation.plan
    host = Host(plan.sharding.offload_folder)

    def apply() -> None:
        for weight in Inventory(preparation.model, plan.sharding).weights:
            for path, part in zip(weight.paths, weight.parts, strict=True):
                if is_offloaded_in_jax(weight, part, plan):
                    offloaded = Offloaded(host, part.shape, part.dtype, trains=part.trainable)
                    variable(preparation.model, path).set_value(offloaded)
                    preparation.changed(path, "offloaded")

    return apply
