"""Replays micro-batches as CUDA graphs, where the GPU would otherwise wait for Python to launch its kernels.

A replay launches the kernels that the eager pass does, so whether and when a graph is made changes no result.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.runtime.graphs.torch import Graph, Watch, capture, rehearsal
from meshwright_train.step.batches import Part, Sums, loss_in

Measure = Callable[[Part], Sums]

_MOST_GRAPHS = 32
# If the GPU ends a pass within this share of the time that the host took, it was waiting for the host.
_LARGEST_BACKLOG = 0.2


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    #: The parameters that get a gradient, by their place.
    reached: list[int]
    #: Of the sums that it gives.
    names: list[str]


def backward(sums: Sums, weight_of: Callable[[Sums], Any]) -> Sums:
    """Add the gradient of the summed loss, times its weight, to the parameters' own."""
    torch.autograd.backward(loss_in(sums)[0] * weight_of(sums))
    return {name: pair.detach() for name, pair in sums.items()}


class GraphedBackward:
    """As `backward`, for micro-batches that are dicts of tensors.

    The first call of a kind compiles and tunes. The second is timed, and captured if the host held the GPU back.
    """

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self._watch = Watch(model)
        self._parameters = parameters
        self._runtime = torch.get_device_module(parameters[0].device)
        self._addresses: list[int] = []
        self._calls = Counter[Hashable]()
        self.captured: dict[Hashable, _Captured] = {}
        # Every graph adds to these, which then serve as the parameters' gradients.
        self._sums: list[Tensor] = []

    def __call__(self, measure: Measure, part: Part, weight: float) -> Sums:
        kind = part.kind
        inputs = list(part.batch.values())

        def eagerly() -> Sums:
            return backward(measure(part), lambda _: weight)

        if self._has_hooks():
            return eagerly()
        if (addresses := self._watch.addresses()) != self._addresses:
            self._addresses = addresses
            self._calls.clear()
            self.captured.clear()
        if kind in self.captured:
            return self._replay(self.captured[kind], weight, *inputs)
        self._calls[kind] += 1
        if self._calls[kind] != 2 or len(self.captured) == _MOST_GRAPHS:
            return eagerly()
        device = inputs[0].device
        self._runtime.synchronize(device)
        start = time.perf_counter()
        with rehearsal() as values:
            sums = eagerly()
        launched = time.perf_counter()
        self._runtime.synchronize(device)
        if time.perf_counter() - launched < _LARGEST_BACKLOG * (launched - start) and self._has_room(device):
            self._capture(measure, part, values, list(sums))
        return sums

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

    def _capture(self, measure: Measure, part: Part, values: list[int], names: list[str]) -> None:
        self._sums = self._sums or list(map(torch.empty_like, self._parameters))
        pool = next((it.graph.graph.pool() for it in self.captured.values()), None)
        reached: list[int] = []
        inputs = list(part.batch.values())
        work = partial(self._add_to_sums, measure, part, reached)
        if graph := capture(work, [_as_tensor(1.0, inputs[0]), *inputs], values, pool):
            self.captured[part.kind] = _Captured(graph, reached, names)

    def _add_to_sums(self, measure: Measure, part: Part, reached: list[int], weight: Tensor, *inputs: Tensor) -> Tensor:
        sums = measure(replace(part, batch=dict(zip(part.batch, inputs, strict=True))))
        loss = loss_in(sums)[0]
        loss = loss * weight.to(loss.dtype)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        reached[:] = [place for place, gradient in enumerate(gradients) if gradient is not None]
        torch._foreach_add_([self._sums[place] for place in reached], [gradients[place] for place in reached])
        return torch.stack(list(sums.values())).detach()

    def _replay(self, captured: _Captured, weight: float, *inputs: Tensor) -> Sums:
        fresh = []
        for place in captured.reached:
            parameter = self._parameters[place]
            total = self._sums[place]
            if parameter.grad is None:
                fresh.append(total)
            elif parameter.grad is not total:
                total.copy_(parameter.grad)
            parameter.grad = total
        if fresh:
            torch._foreach_zero_(fresh)
        return dict(zip(captured.names, captured.graph.replay(_as_tensor(weight, inputs[0]), *inputs), strict=True))


def _as_tensor(weight: float, beside: Tensor) -> Tensor:
    return torch.full((), weight, dtype=torch.float64, device=beside.device)
