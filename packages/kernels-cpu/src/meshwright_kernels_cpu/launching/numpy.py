"""Launches on NumPy arrays, with threads that last for the call."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright_kernels_cpu.launching import ABSENT, Output, address, layout, prepared, rows_of


def run(kernel: str, inputs: Sequence[Any], outputs: Sequence[Output], numbers: Any, as_rows: bool) -> list[Any]:
    given = [x if x is None else np.require(x, x.dtype.newbyteorder("="), ["C", "A"]) for x in inputs]
    results = [np.empty(it.shape, it.dtype) for it in outputs]
    tensors = list[bytes]()
    for x in (*given, *results):
        if x is None:
            tensors.append(ABSENT)
        else:
            x = x.reshape(rows_of(x.shape)) if as_rows else x
            strides = [stride // x.itemsize for stride in x.strides]
            tensors += address(x.ctypes.data), layout(x.dtype.name == "bfloat16", x.shape, strides)
    if results[0].size:
        prepared(kernel, tensors, numbers, _threads(), None)()
    return results


def _threads() -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
