"""CUDA graphs of a model's steps.

A step first runs eagerly as a warm-up, which compiles and tunes its kernels and records what it reads through
`host_value`. The capture is given those values again. A step that needs the host in any other way is not captured.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from meshwright.arrays.torch.host_copies import host_reads
from meshwright.errors import summary

__all__ = ["Graph", "GraphGuard", "capture", "has_graphs", "record_host_values"]

_log = logging.getLogger("meshwright.graphs")
_ATEN: Any = torch.ops.aten
_INDEXING_OPS = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# The allocators keep a pointer to a graph whose capture never ended.
_failed_graphs: list[Any] = []


def has_graphs(device: torch.device) -> bool:
    """Whether a device supports CUDA graphs.

    Args:
        device: A torch device.
    """
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class GraphGuard:
    """Checks cheaply, before each replay, what a CUDA graph of a model takes for constant.

    Args:
        model: The model. Its modules are listed once.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._hooks += [getattr(module, name) for module in modules for name in _HOOKS]
        self._tensors = [tensors for module in modules for tensors in (module._parameters, module._buffers) if tensors]

    def has_hooks(self) -> bool:
        """Whether any of the modules has a hook now, which a replay would skip."""
        return any(self._hooks)

    def addresses(self) -> list[int]:
        """The addresses of the parameters and buffers now. A graph is stale once they change."""
        return [x.data_ptr() for tensors in self._tensors for x in tensors.values() if x is not None]


@dataclass(frozen=True)
class Graph:
    """A captured step.

    Attributes:
        graph: The `torch.cuda.CUDAGraph`.
        inputs: The static tensors from which it reads.
        result: The static tensor to which it writes. The next replay of any graph in its memory pool overwrites it.
    """

    graph: Any
    inputs: list[Tensor]
    result: Tensor

    def replay(self, *inputs: Tensor) -> Tensor:
        """Run the step again, and return a copy of its result.

        Args:
            *inputs: Tensors of the shapes that it was captured with.
        """
        for static, given in zip(self.inputs, inputs, strict=True):
            static.copy_(given)
        self.graph.replay()
        return self.result.clone()


@contextmanager
def record_host_values() -> Iterator[list[int]]:
    """A context for a step's warm-up. It gives the list of the values that the step reads, for `capture`."""
    values: list[int] = []
    host_reads.recorded = values
    try:
        yield values
    finally:
        host_reads.recorded = None


def capture(step: Callable[..., Tensor], inputs: Sequence[Tensor], values: list[int], pool: Any = None) -> Graph | None:
    """Capture `step(*inputs)` as a CUDA graph. None of its work runs until the graph is replayed.

    Args:
        step: The function, which has been warmed up.
        inputs: Its arguments, which are copied.
        values: What `record_host_values` recorded in the warm-up.
        pool: Another graph's memory pool to share. By default it gets its own.

    Returns:
        The graph. None if the step waits for the device or draws random numbers on the host, or if CUDA refuses.
    """
    static_inputs = [x.clone() for x in inputs]
    random_state = torch.get_rng_state()
    host_reads.replayed = iter(values)
    try:
        device = static_inputs[0].device
        with _capturing(device, pool) as graph, _RefuseSyncs():  # type: ignore[no-untyped-call]
            result = step(*static_inputs)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise RuntimeError("it draws random numbers on the host")
    except RuntimeError as error:
        _log.debug("This step runs without a CUDA graph: %s", summary(error))
        torch.set_rng_state(random_state)
        return None
    finally:
        host_reads.replayed = None
    return Graph(graph, static_inputs, result)


@contextmanager
def _capturing(device: torch.device, pool: Any) -> Iterator[Any]:
    runtime = torch.get_device_module(device)
    graph = runtime.CUDAGraph()
    pool = pool or runtime.graph_pool_handle()
    runtime.empty_cache()  # That of eager steps and of former graphs, which no capture can free.
    with ExitStack() as stack:
        if gc.isenabled():  # To collect another graph would spoil this one.
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(runtime.stream(_side_stream(device)))
        # Another thread may be copying a checkpoint to the host.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, graph, pool)
                raise


def _recover(device: torch.device, failed: Any, pool: Any) -> None:
    """CUDA has refused the capture, and torch's allocator and generator still take it to be under way."""
    _failed_graphs.append(failed)
    runtime = torch.get_device_module(device)
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    dummy = runtime.CUDAGraph()
    dummy.capture_begin(capture_error_mode="thread_local")
    torch.zeros((), device=device)
    dummy.capture_end()


@cache
def _side_stream(device: torch.device) -> Any:
    """Graphs share memory only if one stream captured them."""
    return torch.get_device_module(device).Stream(device)


class _RefuseSyncs(TorchDispatchMode):
    """Raises at an op that waits for the device. CUDA's own error would spoil the capture's stream and generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in _INDEXING_OPS:
            syncs = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            syncs = not _SYNCING_TAGS.isdisjoint(op.tags)
        if syncs and any(isinstance(x, Tensor) and not x.is_cpu for x in tree_leaves(args)):
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **kwargs or {})
