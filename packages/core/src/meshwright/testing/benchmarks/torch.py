"""Workloads in PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from meshwright.testing.benchmarks import Work, Workload

__all__ = ["both_passes"]


def both_passes(
    name: str, ours: Any, peers: dict[str, Any], inputs: list[torch.Tensor], **needs: tuple[float, float]
) -> Iterator[Workload]:
    """For a race: the forward pass, and then both."""
    trained = [x.detach().requires_grad_() for x in inputs]
    dy = torch.randn_like(ours(*inputs))

    def forward(function: Any) -> Work:
        return partial(function, *inputs)

    def both(function: Any) -> Work:
        return lambda: torch.autograd.grad(function(*trained), trained, dy)

    for place, (label, bind) in enumerate((("", forward), (", with backward", both))):
        least = {key: values[place] for key, values in needs.items()}
        yield Workload(name + label, bind(ours), {peer: bind(each) for peer, each in peers.items()}, **least)
