"""The process group of jax.distributed."""

import os
from typing import Any

import jax
from jax.experimental import multihost_utils

from meshwright.accelerators import shared_accelerator
from meshwright.errors import UsageError, summary
from meshwright.runtime.process_group import ProcessGroup
from meshwright.world import World, endpoint

__all__ = ["find", "join"]


def find() -> ProcessGroup:
    """The process group of jax.distributed, or this process alone if that is not initialized."""
    if not jax.distributed.is_initialized():
        return ProcessGroup()
    return ProcessGroup(jax.process_index(), jax.process_count(), multihost_utils.process_allgather)


def join(device: str, world: World) -> None:
    """Initialize jax.distributed, unless that is done or this process is alone. JAX must have made no array yet.

    Args:
        device: The plan's `device`.
        world: This process's rank, and where the processes meet.
    """
    has_others = world.size > 1 or (world.delegated and device != "cpu")
    if jax.distributed.is_initialized() or not has_others:
        return
    settings: dict[str, Any] = {}
    if not world.delegated:
        # torchrun listens on the port itself.
        port = world.port + 1 if "TORCHELASTIC_RUN_ID" in os.environ else world.port
        coordinator = endpoint(world.address, port)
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
