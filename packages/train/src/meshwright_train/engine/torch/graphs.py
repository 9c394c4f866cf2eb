"""Replays micro-batches as CUDA graphs, where the GPU would otherwise wait for Python to launch its kernels.

A replay launches the kernels that the eager pass does, so whether and when a graph is made changes no result.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from meshwright.graphs.torch import Graph, Watch, capture, rehearsal

_MOST_GRAPHS = 32
# If the GPU ends a pass within this share of the time that the host took, it was waiting for the host.
_LARGEST_BACKLOG = 0.2


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    #: The parameters that get a gradient, by their place.
    reached: list[int]


class GraphedBackward:
    """Adds the gradient of `weight * summed_loss(*inputs)` to the parameters' own, and returns that loss.

    The first call of a kind compiles and tunes. The second is timed, and captured if the host held the GPU back.
    """

    def __init__(self, model: nn.Module, parameters: list[Tensor], summed_loss: Callable[..., Tensor]) -> None:
        self._watch, self._parameters, self._summed_loss = Watch(model), parameters, summed_loss
        self._runtime = torch.get_device_module(parameters[0].device)
        self._addresses: list[int] = []
        self._calls = Counter[Hashable]()
        self.captured: dict[Hashable, _Captured] = {}
        # Every graph adds to these, which then serve as the parameters' gradients.
        self._sums: list[Tensor] = []

    def __call__(self, kind: Hashable, weight: float, *inputs: Tensor) -> Tensor:
        """`kind` holds all that decides which kernels run, and at what sizes."""
        if self._has_hooks():
            return self._eagerly(weight, *inputs)
        if (addresses := self._watch.addresses()) != self._addresses:
            self._addresses = addresses
            self._calls.clear()
            self.captured.clear()
        if kind in self.captured:
            return self._replay(self.captured[kind], weight, *inputs)
        self._calls[kind] += 1
        if self._calls[kind] != 2 or len(self.captured) == _MOST_GRAPHS:
            return self._eagerly(weight, *inputs)
        device = inputs[0].device
        self._runtime.synchronize(device)
        start = time.perf_counter()
        with rehearsal() as values:
            loss = self._eagerly(weight, *inputs)
        launched = time.perf_counter()
        self._runtime.synchronize(device)
        if time.perf_counter() - launched < _LARGEST_BACKLOG * (launched - start) and self._has_room(device):
            self._capture(kind, values, *inputs)
        return loss

    def _has_hooks(self) -> bool:
        return self._watch.has_hooks() or any(
            x._backward_hooks or x._post_accumulate_grad_hooks for x in self._parameters
        )

    def _has_room(self, device: torch.device) -> bool:
        """A graph keeps its memory to itself, so there must be as much again for the passes that stay eager."""
        working = self._runtime.memory_reserved(device) - self._runtime.memory_allocated(device)
        # Beside the gradients and the optimizer's state, which may be still to come: their sums, and those of a pass.
        gradients = 4 * sum(parameter.nbytes for parameter in self._parameters)
        return bool(self._runtime.mem_get_info(device)[0] > 1.25 * working + gradients)

    def _eagerly(self, weight: float, *inputs: Tensor) -> Tensor:
        loss = self._summed_loss(*inputs) * weight
        torch.autograd.backward(loss)
        return loss.detach()

    def _capture(self, kind: Hashable, values: list[int], *inputs: Tensor) -> None:
        self._sums = self._sums or list(map(torch.empty_like, self._parameters))
        pool = next((it.graph.graph.pool() for it in self.captured.values()), None)
        reached: list[int] = []
        if graph := capture(partial(self._add_to_sums, reached), [_as_tensor(1.0, inputs[0]), *inputs], values, pool):
            self.captured[kind] = _Captured(graph, reached)

    def _add_to_sums(self, reached: list[int], weight: Tensor, *inputs: Tensor) -> Tensor:
        loss = self._summed_loss(*inputs)
        loss = loss * weight.to(loss.dtype)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        reached[:] = [place for place, gradient in enumerate(gradients) if gradient is not None]
        torch._foreach_add_([self._sums[place] for place in reached], [gradients[place] for place in reached])
        return loss.detach()

    def _replay(self, captured: _Captured, weight: float, *inputs: Tensor) -> Tensor:
        fresh = []
        for place in captured.reached:
            parameter, total = self._parameters[place], self._sums[place]
            if parameter.grad is None:
                fresh.append(total)
            elif parameter.grad is not total:
                total.copy_(parameter.grad)
            parameter.grad = total
        if fresh:
            torch._foreach_zero_(fresh)
        return captured.graph.replay(_as_tensor(weight, inputs[0]), *inputs)


def _as_tensor(weight: float, beside: Tensor) -> Tensor:
    return torch.full((), weight, dtype=torch.float64, device=beside.device)
