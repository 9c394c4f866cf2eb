"""Launches on NumPy arrays, with threads that last for the call."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright_kernels_cpu.launching import ABSENT, Output, bind_call, pack_address, pack_layout, rows_of


def run(kernel: str, inputs: Sequence[Any], outputs: Sequence[Output], numbers: Any, as_rows: bool) -> list[Any]:
    operands = [x if x is None else np.require(x, x.dtype.newbyteorder("="), ["C", "A"]) for x in inputs]
    results = [np.empty(output.shape, output.dtype) for output in outputs]
    tensors = list[bytes]()
    for x in (*operands, *results):
        if x is None:
            tensors.append(ABSENT)
        else:
            x = x.reshape(rows_of(x.shape)) if as_rows else x
            strides = [stride // x.itemsize for stride in x.strides]
            tensors += pack_address(x.ctypes.data), pack_layout(x.dtype.name == "bfloat16", x.shape, strides)
    if results[0].size:
        call = bind_call(kernel, tensors, numbers, _threads(), None)
        call()
    return results


def _threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal():
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
