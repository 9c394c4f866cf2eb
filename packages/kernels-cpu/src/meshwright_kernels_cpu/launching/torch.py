"""Launches on torch tensors, in PyTorch's own OpenMP threads, and takes the products and loops between launches."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays.torch import launch_recorder
from meshwright_kernels_cpu.launching import ABSENT, address, layout, prepared, rows_of


def _find_openmp() -> ctypes.c_void_p | None:
    """A symbol is looked up in a library's dependencies too. Without it, each call starts threads of its own."""
    with suppress(OSError, AttributeError):
        found = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")).GOMP_parallel
        return ctypes.cast(found, ctypes.c_void_p)
    return None


class _Mode(threading.local):
    runs = True


_OPENMP = _find_openmp()
_mode = _Mode()


def run(kernel: str, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Any, as_rows: bool) -> list[Any]:
    """Decoding calls it hundreds of times for a token, so it asks each tensor as little as it can."""
    first = inputs[0]
    results = list[Any]()
    used = []
    tensors = list[bytes]()
    for it in outputs:
        if it is None or (it.over is not None and inputs[it.over].dtype is it.dtype):
            results.append(it and inputs[it.over])
        else:
            results.append(first.new_empty(it.shape, dtype=it.dtype))
    if not _mode.runs:
        return results
    if 0 in first.shape:
        return [x if x is None else x.zero_() for x in results]
    for x in (*inputs, *results):
        if x is None:
            tensors.append(ABSENT)
            continue
        if not x.is_cpu:
            raise UsageError(f"The arrays of {kernel} are on the CPU and on {x.device}. Move them to one device.")
        if (fields := _layout(x.dtype, x.shape, x.stride(), as_rows)) is None:
            x = x.contiguous()
            fields = _layout(x.dtype, x.shape, x.stride(), as_rows)
        used.append(x)
        tensors += address(x.data_ptr()), fields or b""
    (again := prepared(kernel, tensors, numbers, torch.get_num_threads(), _OPENMP))()
    if launch_recorder.on_launch:
        launch_recorder.on_launch(again, used)
    return results


@lru_cache(4096)
def _layout(dtype: torch.dtype, shape: Any, strides: Any, as_rows: bool) -> bytes | None:
    """None if the kernels cannot read it as it lies."""
    if shape[-1] > 1 and strides[-1] != 1 and 0 not in shape:
        return None
    if as_rows and len(shape) > 1:
        steps = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1] or [(1, 0)]
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(steps)):
            return None
        strides = steps[-1][1], 1
    elif as_rows:
        strides = 0, 1
    return layout(dtype is torch.bfloat16, rows_of(shape) if as_rows else shape, strides)


def blended(x: Tensor, a: Tensor, y: Tensor, b: Tensor) -> Tensor:
    """a * x + b * y, in place."""
    return x.mul_(a).addcmul_(y, b)


def after(x: Tensor, arrays: Any) -> Any:
    return arrays


def fold(body: Callable[..., Any], carry: Any, arrays: Sequence[Any], size: int) -> tuple[Any, list[Any]]:
    """Calls `body(carry, start, *slices)` along the arrays, and joins the slices that it returns with its carry."""
    count = len(arrays[0])
    wholes = list[Any]()
    if count <= size:
        return body(carry, 0, *arrays)  # type: ignore[no-any-return]
    for start in range(0, count, size):
        carry, parts = body(carry, start, *(x if x is None else x[start : start + size] for x in arrays))
        wholes = wholes or [x if x is None else x.new_empty((count, *x.shape[1:])) for x in parts]
        for whole, part in zip(wholes, parts, strict=True):
            if part is not None:
                whole[start : start + size] = part
    return carry, wholes


def unless(is_idle: Callable[[], Any], work: Callable[[], Any], idle: Any) -> Any:
    """Tokens without a target never get here, unless the step is compiled."""
    return work()


@contextmanager
def without_running() -> Iterator[None]:
    """Inside, a launch only allocates its outputs."""
    _mode.runs = False
    try:
        yield
    finally:
        _mode.runs = True
