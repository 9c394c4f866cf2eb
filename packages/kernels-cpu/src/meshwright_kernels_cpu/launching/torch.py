"""The PyTorch backend. It launches in PyTorch's own OpenMP threads."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays.torch import launch_recorder
from meshwright_kernels_cpu.launching import ABSENT, bind_call, pack_address, pack_layout, rows_of


def _find_openmp() -> ctypes.c_void_p | None:
    """The address of PyTorch's `GOMP_parallel`. Without it, each call starts threads of its own."""
    with suppress(OSError, AttributeError):
        libtorch = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        # A symbol is looked up in a library's dependencies too.
        return ctypes.cast(libtorch.GOMP_parallel, ctypes.c_void_p)
    return None


class _Mode(threading.local):
    runs = True


_FEWEST_BYTES_FROM_NUMPY = 2**19
_ALIGNMENT = 64
_is_profiled = torch.autograd._profiler_enabled  # type: ignore[attr-defined]  # torch has no public way to ask.
_OPENMP = _find_openmp()
_mode = _Mode()


def run(kernel: str, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Any, as_rows: bool) -> list[Any]:
    """Decoding calls this hundreds of times for a token, so it asks each tensor as little as it can."""
    first = inputs[0]
    results = list[Any]()
    for output in outputs:
        if output is None:
            results.append(None)
        elif output.overwrites is not None and inputs[output.overwrites].dtype is output.dtype:
            results.append(inputs[output.overwrites])
        else:
            results.append(_new_tensor(first, output.shape, output.dtype))
    if not _mode.runs:
        return results
    if 0 in first.shape:
        return [x if x is None else x.zero_() for x in results]
    operands = []  # It keeps contiguous copies alive until the kernel has run.
    tensors = list[bytes]()
    for x in (*inputs, *results):
        if x is None:
            tensors.append(ABSENT)
            continue
        if not x.is_cpu:
            raise UsageError(f"The arrays of {kernel} are on the CPU and on {x.device}. Move them to one device.")
        layout = _layout(x.dtype, x.shape, x.stride(), as_rows)
        if layout is None:
            x = x.contiguous()
            layout = _layout(x.dtype, x.shape, x.stride(), as_rows)
        operands.append(x)
        tensors += pack_address(x.data_ptr()), layout or b""
    call = bind_call(kernel, tensors, numbers, torch.get_num_threads(), _OPENMP)
    call()
    if launch_recorder.on_launch:
        launch_recorder.on_launch(call, operands)
    return results


def _new_tensor(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A large one is in memory of NumPy's, unless torch's profiler is counting.

    torch takes its own from `posix_memalign`, for which glibc cannot use a freed block of the same size again. The
    holes would come to a third of a step's activations.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < _FEWEST_BYTES_FROM_NUMPY or not _mode.runs or _is_profiled():
        return like.new_empty(shape, dtype=dtype)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
    flat = torch.frombuffer(block, dtype=dtype, count=count, offset=-address % _ALIGNMENT)
    return flat.resize_(shape)  # Autograd would not let a view be changed in place.


@lru_cache(4096)
def _layout(dtype: torch.dtype, shape: Any, strides: Any, as_rows: bool) -> bytes | None:
    """The packed layout, or None if the kernels cannot read the tensor without a contiguous copy."""
    if shape[-1] > 1 and strides[-1] != 1 and 0 not in shape:
        return None
    if as_rows and len(shape) > 1:
        row_axes = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(row_axes)):
            return None
        row_stride = row_axes[-1][1] if row_axes else 0
        strides = row_stride, 1
    elif as_rows:
        strides = 0, 1
    return pack_layout(dtype is torch.bfloat16, rows_of(shape) if as_rows else shape, strides)


def weighted_sum(x: Tensor, a: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return x.mul_(a).addcmul_(y, b)


def schedule_after(x: Tensor, weight: Any) -> Any:
    return weight


def scan_chunks(body: Callable[..., Any], carry: Any, arrays: Sequence[Any], size: int) -> tuple[Any, list[Any]]:
    length = len(arrays[0])
    if length <= size:
        return body(carry, 0, *arrays)  # type: ignore[no-any-return]
    outputs = list[Any]()
    for start in range(0, length, size):
        rows = slice(start, start + size)
        carry, chunks = body(carry, start, *(x if x is None else x[rows] for x in arrays))
        if not outputs:
            outputs = [x if x is None else x.new_empty((length, *x.shape[1:])) for x in chunks]
        for output, chunk in zip(outputs, chunks, strict=True):
            if chunk is not None:
                output[rows] = chunk
    return carry, outputs


def skip_if(is_idle: Callable[[], Any], work: Callable[[], Any], idle_result: Any) -> Any:
    """Always does the work: tokens without a target never get here, unless the step is compiled."""
    return work()


@contextmanager
def without_running() -> Iterator[None]:
    """Inside, a launch only allocates its outputs."""
    _mode.runs = False
    try:
        yield
    finally:
        _mode.runs = True
