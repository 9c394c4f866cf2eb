"""An integer tensor that came from the host keeps a copy there, from which a step reads what it must know."""

import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

__all__ = ["derived", "host_copy", "host_value", "uploaded"]

_COPY = "meshwright_host_copy"


class _HostReads(threading.local):
    """A CUDA graph's rehearsal lists what `host_value` gives in `noted`, and its capture is `foretold` the same."""

    noted: list[int] | None = None
    foretold: Iterator[int] | None = None


host_reads = _HostReads()


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, for which the host does not wait if the device has streams."""
    if not x.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return x.to(device)
    runtime = torch.get_device_module(device)
    # A copy of its own, since the caller's could change while it travels. Pageable memory is copied aside anyway.
    can_pin = hasattr(runtime, "host_memory_stats") and not (x.is_sparse or x.requires_grad)
    staged = torch.empty_like(x, pin_memory=True).copy_(x) if can_pin else x
    moved = staged.to(device, non_blocking=hasattr(runtime, "stream") and (staged is not x or not x.is_pinned()))
    return _with_copy(moved, x.clone()) if x.dtype in (torch.int32, torch.int64) else moved


def host_copy(x: Tensor) -> Tensor | None:
    """None if it has none, or has changed since."""
    if x.is_cpu or torch.compiler.is_compiling():
        return None
    copy, version = getattr(x, _COPY, (None, None))
    return copy if copy is not None and version == x._version else None


def derived(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, which has a copy on the host if `x` has."""
    copy = host_copy(x)
    return function(x) if copy is None else _with_copy(function(x), function(copy))


def host_value(function: Callable[[Tensor], Tensor], x: Tensor) -> int:
    """`int(function(x))`, which must be the same in all steps of a kind. A graph checks on the device that it is."""
    if host_reads.foretold is not None:
        if (value := next(host_reads.foretold, None)) is None:
            raise RuntimeError("the step reads more from the device than its rehearsal did")
        torch._assert_async(function(x) == value, "A CUDA graph met a step of another kind than it was captured for.")
        return value
    copy = host_copy(x)
    value = int(function(x if copy is None else copy))
    if host_reads.noted is not None:
        host_reads.noted.append(value)
    return value


def _with_copy(x: Tensor, copy: Tensor) -> Tensor:
    if not x.is_inference():  # Nothing would tell that it has changed.
        setattr(x, _COPY, (copy, x._version))
    return x
