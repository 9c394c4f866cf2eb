"""Host copies of uploaded integer tensors, from which a step reads values without waiting for the device."""

import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

__all__ = ["derived", "host_copy", "host_value", "uploaded"]

# An attribute of the device's tensor: the host copy, and the tensor's version when that was made.
_COPY = "meshwright_host_copy"


class _HostReads(threading.local):
    #: In the warm-up before a CUDA graph's capture, the values that `host_value` has returned.
    recorded: list[int] | None = None
    #: In the capture, those same values, which it then returns in turn.
    replayed: Iterator[int] | None = None


host_reads = _HostReads()


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without blocking if the device has streams.

    Args:
        x: A tensor. One of int32 or int64 that comes from the host keeps a copy there.
        device: Where it goes.
    """
    if not x.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return x.to(device)
    runtime = torch.get_device_module(device)
    # A copy of its own, since the caller's could change while it travels. Pageable memory is copied aside anyway.
    can_pin = hasattr(runtime, "host_memory_stats") and not (x.is_sparse or x.requires_grad)
    staged = torch.empty_like(x, pin_memory=True).copy_(x) if can_pin else x
    non_blocking = hasattr(runtime, "stream") and (staged is not x or not x.is_pinned())
    moved = staged.to(device, non_blocking=non_blocking)
    return _with_copy(moved, x.clone()) if x.dtype in (torch.int32, torch.int64) else moved


def host_copy(x: Tensor) -> Tensor | None:
    """A device tensor's copy on the host. None if it has none, or if it has changed since.

    Args:
        x: A tensor, as `uploaded` or `derived` returned it.
    """
    if x.is_cpu or torch.compiler.is_compiling():
        return None
    copy, version = getattr(x, _COPY, (None, None))
    return copy if copy is not None and version == x._version else None


def derived(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compute `function(x)`, whose result has a host copy if `x` has one.

    Args:
        function: A pure function of one tensor. It is also applied to the host copy.
        x: Its argument.
    """
    copy = host_copy(x)
    return function(x) if copy is None else _with_copy(function(x), function(copy))


def host_value(function: Callable[[Tensor], Tensor], x: Tensor) -> int:
    """Read `int(function(x))` on the host, from the host copy if `x` has one.

    A CUDA graph takes the value for a constant, so it must be the same in all steps of a kind. The graph asserts that
    on the device.

    Args:
        function: A pure function from a tensor to an integer or boolean scalar.
        x: Its argument.
    """
    if host_reads.replayed is not None:
        if (value := next(host_reads.replayed, None)) is None:
            raise RuntimeError("the step reads more from the device than its rehearsal did")
        torch._assert_async(function(x) == value, "A CUDA graph met a step of another kind than it was captured for.")
        return value
    copy = host_copy(x)
    value = int(function(x if copy is None else copy))
    if host_reads.recorded is not None:
        host_reads.recorded.append(value)
    return value


def _with_copy(x: Tensor, copy: Tensor) -> Tensor:
    if not x.is_inference():  # Nothing would tell that it has changed.
        setattr(x, _COPY, (copy, x._version))
    return x
