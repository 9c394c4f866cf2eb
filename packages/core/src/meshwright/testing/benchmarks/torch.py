"""Kernel benchmarks' workloads in PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from meshwright.testing.benchmarks import Work, Workload

__all__ = ["forward_backward_workloads"]


def forward_backward_workloads(
    name: str, ours: Any, baselines: dict[str, Any], inputs: list[torch.Tensor], **costs: tuple[float, float]
) -> Iterator[Workload]:
    """Two workloads for a differentiable function: its forward pass, and its forward and backward passes.

    Args:
        name: Their label in the report.
        ours: The function, with our kernel.
        baselines: Other implementations, by name.
        inputs: The arguments, which all get gradients.
        **costs: A workload's `operations` and `bytes`, each as a pair: without the backward pass, and with it.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    grad_output = torch.randn_like(ours(*inputs))

    def forward(function: Any) -> Work:
        return partial(function, *inputs)

    def forward_backward(function: Any) -> Work:
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad_output)

    def workload(label: str, bind: Callable[[Any], Work], cost: dict[str, float]) -> Workload:
        return Workload(label, bind(ours), {key: bind(baseline) for key, baseline in baselines.items()}, **cost)

    yield workload(name, forward, {key: cost for key, (cost, _) in costs.items()})
    yield workload(f"{name}, with backward", forward_backward, {key: cost for key, (_, cost) in costs.items()})
