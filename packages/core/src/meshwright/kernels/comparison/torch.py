"""Runs a sample forward and backward in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from meshwright.kernels.comparison import cotangent
from meshwright.modules.torch import cast, find_device, from_numpy, to_numpy

__all__ = ["hardware", "placing", "to_numpy", "traced", "wait", "with_gradients"]


@contextmanager
def placing(device: str) -> Iterator[Callable[..., torch.Tensor]]:
    def place(value: Any, dtype: str | None = None) -> torch.Tensor:
        if dtype is None:
            return from_numpy(value, find_device(device))
        return cast(place(value.astype("float32")), dtype)

    # The device's own thread for backward passes may be the one that waits for this.
    with torch.autograd.set_multithreading_enabled(False):
        yield place


def hardware(device: str) -> str | None:
    target = find_device(device)
    runtime = torch.get_device_module(target)
    if not hasattr(runtime, "get_device_name"):  # As on a CPU, where times mean nothing.
        return None
    return f"{runtime.get_device_name(target)}, torch {torch.__version__}"


def wait(results: list[torch.Tensor]) -> None:
    if not results[0].is_cpu:
        torch.accelerator.synchronize(results[0].device)


def traced(call: Callable[..., Any], *inputs: torch.Tensor) -> list[tuple[str, Any]]:
    """There is no other way, since torch.compile runs eagerly what it cannot trace."""
    return []


def with_gradients(call: Callable[..., tuple[torch.Tensor, ...]], inputs: list[torch.Tensor]) -> Callable[[], Any]:
    cotangents: list[torch.Tensor] = []

    def forward_backward() -> list[torch.Tensor]:
        results = call(*(x.requires_grad_() for x in inputs))
        if not results[0].requires_grad:
            return [*results, *map(torch.zeros_like, inputs)]
        if not cotangents:
            cotangents.extend(torch.from_numpy(cotangent(tuple(y.shape))).to(y) for y in results)
        return [*results, *torch.autograd.grad(results, inputs, cotangents)]

    return forward_backward
