"""The default process group of torch.distributed."""

import atexit
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined]

from meshwright.accelerators import Accelerator, shared_accelerator
from meshwright.errors import UsageError
from meshwright.runtime.process_group import ProcessGroup
from meshwright.world import World, endpoint

__all__ = ["find", "join"]

_GLOO_GRACE_SECONDS = 0.2


def find() -> ProcessGroup:
    """The default process group, or this process alone if there is none."""
    if not (dist.is_available() and dist.is_initialized()):
        return ProcessGroup()
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), _all_gather)


def join(device: str, world: World) -> torch.device:
    """Initialize the default process group, unless there is one, and return this process's device.

    Args:
        device: The plan's `device`.
        world: This process's rank, and where the processes meet.
    """
    accelerator = shared_accelerator(device, "torch", world)
    if accelerator.torch_backend is None:
        raise UsageError(
            f'torch.distributed does not work on {accelerator.name} devices. Set device = "cpu", or use one.'
        )
    local_device = _select_device(accelerator, device, world)
    if not dist.is_initialized():
        dist.init_process_group(accelerator.torch_backend, rank=world.rank, world_size=world.size, **_rendezvous(world))
        atexit.register(_destroy_group)
    return local_device


def _select_device(accelerator: Accelerator, device: str, world: World) -> torch.device:
    """Make this process's device the current one. A user who has made the group has chosen it too."""
    if accelerator.name == "cpu":
        return torch.device("cpu")
    if dist.is_initialized():
        return torch.device(accelerator.name, torch.accelerator.current_device_index())
    if named_index := device.partition(":")[2]:
        index = int(named_index)
    else:
        indices = accelerator.share("torch", world)
        index = indices[0] if indices else 0
    local_device = torch.device(accelerator.name, index)
    torch.accelerator.set_device_index(local_device)
    return local_device


def _rendezvous(world: World) -> dict[str, Any]:
    """The arguments of `init_process_group` that say where the processes meet."""
    if world.size == 1:
        return {"store": HashStore()}
    if world.rendezvous:
        return {"store": FileStore(world.rendezvous, world.size)}
    return {"init_method": f"tcp://{endpoint(world.address, world.port)}"}


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Gloo's threads live on while a mesh or a model refers to their group. They need the GIL to drop the last
    # collective's tensors, and abort the process if Python is finalizing by then. torch has no way to wait for them.
    time.sleep(_GLOO_GRACE_SECONDS)


def _all_gather(vector: Any) -> Any:
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    local = torch.from_numpy(vector).to(device)
    rows = local.new_empty(dist.get_world_size(), len(local))
    dist.all_gather(list(rows), local)
    return rows.cpu().numpy()
