"""Replays micro-batches as CUDA graphs, where the GPU would otherwise wait for Python to launch its kernels.

A replay launches the kernels that the eager pass does, so whether and when a graph is captured changes no result.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.runtime.graphs.torch import Graph, GraphGuard, capture, record_host_values
from meshwright_train.step.batches import MicroBatch, Sums, loss_pair

Forward = Callable[[MicroBatch], Sums]

_MAX_GRAPHS = 32
# If the GPU ends a pass within this fraction of the time that the host took, it was waiting for the host.
_MAX_BACKLOG = 0.2


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    #: The indices of the parameters that get a gradient.
    used_parameters: list[int]
    #: The names of the sums that it gives.
    metric_names: list[str]


def backward(sums: Sums, weight_of: Callable[[Sums], Any]) -> Sums:
    """Add the gradient of the summed loss, times its weight, to the parameters' own. Returns the sums, detached."""
    torch.autograd.backward(loss_pair(sums)[0] * weight_of(sums))
    return {name: pair.detach() for name, pair in sums.items()}


class GraphedBackward:
    """Runs the forward pass and `backward` as a CUDA graph, for micro-batches that are dicts of tensors.

    The first call of a kind compiles and tunes. The second is timed, and captured if the host held the GPU back.
    """

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self._watch = GraphGuard(model)
        self._parameters = parameters
        self._device_module = torch.get_device_module(parameters[0].device)
        self._addresses: list[int] = []
        self._call_counts = Counter[Hashable]()
        self.captured: dict[Hashable, _Captured] = {}
        # Every graph adds to these, which then serve as the parameters' gradients.
        self._gradient_buffers: list[Tensor] = []

    def __call__(self, forward: Forward, micro_batch: MicroBatch, weight: float) -> Sums:
        if self._has_hooks():
            return _run_eagerly(forward, micro_batch, weight)
        self._drop_stale_graphs()
        kind = micro_batch.kind
        if kind in self.captured:
            return self._replay(self.captured[kind], weight, *micro_batch.batch.values())
        self._call_counts[kind] += 1
        if self._call_counts[kind] == 2 and len(self.captured) < _MAX_GRAPHS:
            return self._time_and_capture(forward, micro_batch, weight)
        return _run_eagerly(forward, micro_batch, weight)

    def _has_hooks(self) -> bool:
        if self._watch.has_hooks():
            return True
        return any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in self._parameters)

    def _drop_stale_graphs(self) -> None:
        """A graph holds the addresses of the model's tensors, so it is useless once one has moved."""
        addresses = self._watch.addresses()
        if addresses != self._addresses:
            self._addresses = addresses
            self._call_counts.clear()
            self.captured.clear()

    def _time_and_capture(self, forward: Forward, micro_batch: MicroBatch, weight: float) -> Sums:
        """Run eagerly, and capture a graph for later calls if that would be faster and fits."""
        device = next(iter(micro_batch.batch.values())).device
        self._device_module.synchronize(device)
        start = time.perf_counter()
        with record_host_values() as host_values:
            sums = _run_eagerly(forward, micro_batch, weight)
        launched = time.perf_counter()
        self._device_module.synchronize(device)
        backlog_seconds = time.perf_counter() - launched
        is_host_bound = backlog_seconds < _MAX_BACKLOG * (launched - start)
        if is_host_bound and self._has_room(device):
            self._capture(forward, micro_batch, host_values, list(sums))
        return sums

    def _has_room(self, device: torch.device) -> bool:
        """A graph keeps its memory to itself, so there must be as much again for the passes that stay eager."""
        working_bytes = self._device_module.memory_reserved(device) - self._device_module.memory_allocated(device)
        # Beside the gradients and the optimizer's state, which may be still to come: their sums, and those of a pass.
        gradient_bytes = 4 * sum(parameter.nbytes for parameter in self._parameters)
        free_bytes = self._device_module.mem_get_info(device)[0]
        return bool(free_bytes > 1.25 * working_bytes + gradient_bytes)

    def _capture(
        self, forward: Forward, micro_batch: MicroBatch, host_values: list[int], metric_names: list[str]
    ) -> None:
        if not self._gradient_buffers:
            self._gradient_buffers = [torch.empty_like(parameter) for parameter in self._parameters]
        memory_pool = next((captured.graph.graph.pool() for captured in self.captured.values()), None)
        used_parameters: list[int] = []
        work = partial(self._add_to_buffers, forward, micro_batch, used_parameters)
        inputs = list(micro_batch.batch.values())
        weight = _as_tensor(1.0, inputs[0].device)
        if graph := capture(work, [weight, *inputs], host_values, memory_pool):
            self.captured[micro_batch.kind] = _Captured(graph, used_parameters, metric_names)

    def _add_to_buffers(
        self, forward: Forward, micro_batch: MicroBatch, used_parameters: list[int], weight: Tensor, *inputs: Tensor
    ) -> Tensor:
        """What a graph does. It fills `used_parameters`, and returns the sums, stacked."""
        batch = dict(zip(micro_batch.batch, inputs, strict=True))
        sums = forward(replace(micro_batch, batch=batch))
        loss = loss_pair(sums)[0]
        loss = loss * weight.to(loss.dtype)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        used_parameters[:] = [index for index, gradient in enumerate(gradients) if gradient is not None]
        buffers = [self._gradient_buffers[index] for index in used_parameters]
        torch._foreach_add_(buffers, [gradients[index] for index in used_parameters])
        return torch.stack(list(sums.values())).detach()

    def _replay(self, captured: _Captured, weight: float, *inputs: Tensor) -> Sums:
        self._move_gradients_to_buffers(captured.used_parameters)
        pairs = captured.graph.replay(_as_tensor(weight, inputs[0].device), *inputs)
        return dict(zip(captured.metric_names, pairs, strict=True))

    def _move_gradients_to_buffers(self, indices: list[int]) -> None:
        """Make each parameter's buffer its gradient, with what earlier micro-batches have accumulated."""
        to_zero = []
        for index in indices:
            parameter = self._parameters[index]
            buffer = self._gradient_buffers[index]
            if parameter.grad is None:
                to_zero.append(buffer)
            elif parameter.grad is not buffer:
                buffer.copy_(parameter.grad)
            parameter.grad = buffer
        if to_zero:
            torch._foreach_zero_(to_zero)


def _run_eagerly(forward: Forward, micro_batch: MicroBatch, weight: float) -> Sums:
    return backward(forward(micro_batch), lambda _: weight)


def _as_tensor(weight: float, device: torch.device) -> Tensor:
    return torch.full((), weight, dtype=torch.float64, device=device)
