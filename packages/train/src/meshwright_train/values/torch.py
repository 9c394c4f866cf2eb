"""Brings a tensor to the host without waiting for its device."""

from typing import Any

import torch
from torch import Tensor

from meshwright.modules.torch import gathered
from meshwright_train.values import PendingValue, as_host_value


def start_transfer(x: Tensor) -> Any:
    """A CPU tensor's value is returned at once."""
    if x.is_cpu and not x.ndim and type(x) is Tensor and not x.is_complex():
        return x.item()
    x = gathered(x.detach())
    if x.is_floating_point() and x.itemsize < 4:
        x = x.float()
    if x.is_cpu:
        return as_host_value(x.numpy())
    host_copy = x.to("cpu", non_blocking=True)
    event = torch.Event(device=x.device)
    event.record(torch.accelerator.current_stream(x.device))

    def wait() -> Any:
        event.synchronize()
        return host_copy.numpy()

    return PendingValue(event.query, wait)
