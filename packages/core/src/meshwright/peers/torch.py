"""The processes of torch.distributed's default group."""

from typing import Any

import torch
import torch.distributed as dist

from meshwright.peers import Peers


def find() -> Peers:
    if not (dist.is_available() and dist.is_initialized()):
        return Peers()
    return Peers(dist.get_rank(), dist.get_world_size(), _all_gather)


def _all_gather(vector: Any) -> Any:
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    own = torch.from_numpy(vector).to(device)
    everyone = own.new_empty(dist.get_world_size(), len(own))
    dist.all_gather(list(everyone), own)
    return everyone.cpu().numpy()
