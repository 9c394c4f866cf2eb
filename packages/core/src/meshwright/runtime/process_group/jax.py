"""The processes of jax.distributed."""

import os
from typing import Any

import jax
from jax.experimental import multihost_utils

from meshwright.accelerators import shared_accelerator
from meshwright.errors import UsageError, summary
from meshwright.runtime.process_group import ProcessGroup
from meshwright.world import World, endpoint

__all__ = ["join"]


def find() -> ProcessGroup:
    if not jax.distributed.is_initialized():
        return ProcessGroup()
    return ProcessGroup(jax.process_index(), jax.process_count(), multihost_utils.process_allgather)


def join(device: str, world: World) -> None:
    """Start jax.distributed, unless it has started or this process is alone."""
    if jax.distributed.is_initialized() or not (world.size > 1 or (world.delegated and device != "cpu")):
        return
    settings: dict[str, Any] = {}
    if not world.delegated:
        # torchrun listens on the port itself.
        coordinator = endpoint(world.address, world.port + ("TORCHELASTIC_RUN_ID" in os.environ))
        settings = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator if world.address == World.address else None,
            "num_processes": world.size,
            "process_id": world.rank,
            "local_device_ids": shared_accelerator(device, "jax", world).share("jax", world),
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(**settings)
    except RuntimeError as error:
        if "before" not in str(error):
            raise
        raise UsageError(f"Call meshwright.start before JAX makes any array ({summary(error)}).") from error
