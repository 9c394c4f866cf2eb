"""CUDA graphs of a model's steps.

A step is first rehearsed eagerly, which compiles and tunes its kernels and notes what it reads through `host_value`.
A capture is given those values again. A step that needs the host in any other way is not captured.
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

__all__ = ["Graph", "Watch", "capture", "has_graphs", "rehearsal"]

_log = logging.getLogger("meshwright.graphs")
_ATEN: Any = torch.ops.aten
_INDEXING = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# The allocators keep a pointer to a graph whose capture never ended.
_spoilt: list[Any] = []


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class Watch:
    """What a graph of this model takes for constant."""

    def __init__(self, model: nn.Module) -> None:
        everywhere: Any = nn.modules.module
        self._hooks = [getattr(everywhere, f"_global{name}") for name in _HOOKS]
        self._hooks += [getattr(module, name) for module in model.modules() for name in _HOOKS]
        self._holders = [held for module in model.modules() for held in (module._parameters, module._buffers) if held]

    def has_hooks(self) -> bool:
        """A hook needs its Python."""
        return any(self._hooks)

    def addresses(self) -> list[int]:
        return [x.data_ptr() for held in self._holders for x in held.values() if x is not None]


@dataclass(frozen=True)
class Graph:
    graph: Any
    inputs: list[Tensor]
    #: The next replay of any graph in its pool writes over it.
    result: Tensor

    def replay(self, *inputs: Tensor) -> Tensor:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return self.result.clone()


@contextmanager
def rehearsal() -> Iterator[list[int]]:
    """Gives the list of the values that the step inside reads, for `capture`."""
    host_reads.noted = values = list[int]()
    try:
        yield values
    finally:
        host_reads.noted = None


def capture(step: Callable[..., Tensor], inputs: Sequence[Tensor], values: list[int], pool: Any = None) -> Graph | None:
    """The graph of `step(*inputs)`, of which nothing has run yet. None if the step cannot be one."""
    own = [x.clone() for x in inputs]
    random_state = torch.get_rng_state()
    host_reads.foretold = iter(values)
    try:
        with _capturing(own[0].device, pool) as graph, _RefuseWaits():  # type: ignore[no-untyped-call]
            result = step(*own)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise RuntimeError("it draws random numbers on the host")
    except RuntimeError as error:
        _log.debug("This step runs without a CUDA graph: %s", summary(error))
        torch.set_rng_state(random_state)
        return None
    finally:
        host_reads.foretold = None
    return Graph(graph, own, result)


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


def _recover(device: torch.device, spoilt: Any, pool: Any) -> None:
    """CUDA has refused the capture, and torch's allocator and generator still take it to be under way."""
    _spoilt.append(spoilt)
    runtime = torch.get_device_module(device)
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    fresh = runtime.CUDAGraph()
    fresh.capture_begin(capture_error_mode="thread_local")
    torch.zeros((), device=device)
    fresh.capture_end()


@cache
def _side_stream(device: torch.device) -> Any:
    """Graphs share memory only if one stream captured them."""
    return torch.get_device_module(device).Stream(device)


class _RefuseWaits(TorchDispatchMode):
    """Raises before CUDA would, whose own error spoils the capture's stream and generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = not _READING.isdisjoint(op.tags)
        if waits and any(isinstance(x, Tensor) and not x.is_cpu for x in tree_leaves(args)):
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **kwargs or {})
