"""The processes of torch.distributed's default group."""

import atexit
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined]

from meshwright.accelerators import shared_accelerator
from meshwright.errors import UsageError
from meshwright.runtime.process_group import ProcessGroup
from meshwright.world import World, endpoint

__all__ = ["find", "join"]


def find() -> ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        return ProcessGroup()
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), _all_gather)


def join(device: str, world: World) -> torch.device:
    """Make the default group, unless there is one, and return this process's device."""
    accelerator = shared_accelerator(device, "torch", world)
    if accelerator.torch_backend is None:
        raise UsageError(
            f'torch.distributed does not work on {accelerator.name} devices. Set device = "cpu", or use one.'
        )
    if accelerator.name == "cpu":
        own = torch.device("cpu")
    elif dist.is_initialized():
        own = torch.device(accelerator.name, torch.accelerator.current_device_index())
    else:
        index = int(device.partition(":")[2] or (accelerator.share("torch", world) or [0])[0])
        torch.accelerator.set_device_index(own := torch.device(accelerator.name, index))
    if not dist.is_initialized():
        meeting: dict[str, Any] = {"init_method": f"tcp://{endpoint(world.address, world.port)}"}
        if world.size == 1:
            meeting = {"store": HashStore()}
        elif world.rendezvous:
            meeting = {"store": FileStore(world.rendezvous, world.size)}
        dist.init_process_group(accelerator.torch_backend, rank=world.rank, world_size=world.size, **meeting)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return own


def _all_gather(vector: Any) -> Any:
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    own = torch.from_numpy(vector).to(device)
    everyone = own.new_empty(dist.get_world_size(), len(own))
    dist.all_gather(list(everyone), own)
    return everyone.cpu().numpy()
