"""Checks the kernels on this GPU, measures its ceilings, and times the kernels beside their baselines."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright import UsageError
from meshwright.testing.benchmarks import check_ops, time_workloads
from meshwright_kernels_gpu.bench.torch.workloads import normal, workloads
from meshwright_kernels_gpu.launching import chip_at
from meshwright_kernels_gpu.launching import torch as launching


def measure(ops: Sequence[str]) -> dict[str, Any]:
    """Check and time the kernels of these ops, and return the report."""
    if not torch.cuda.is_available():
        raise UsageError("PyTorch finds no GPU to time the kernels on. With --compile, they are compiled without one.")
    chip = chip_at("torch", torch.cuda.current_device())
    if chip.obstacle:
        raise UsageError(f"The kernels cannot run here: {chip.obstacle}. With --compile, they are compiled for others.")
    ops = [op for op in ops if op != "scaled_matmul" or chip.has_fp8]
    checks = check_ops(ops, "triton", "torch")
    times = time_workloads(workloads(ops), ceilings(), seconds)
    return {"device": chip.model} | checks | times


def ceilings() -> dict[str, float]:
    """The peak FLOP/s and memory bandwidth of this GPU."""
    square = normal(8192, 8192)
    copy = torch.empty(2, 2**28, dtype=torch.uint8, device="cuda")
    return {
        "operations": 2 * 8192**3 / seconds(lambda: square @ square),
        "bytes": copy.nbytes / seconds(lambda: copy[0].copy_(copy[1])),
    }


def seconds(function: Callable[[], Any]) -> float:
    return launching.seconds(function, (), calls=31, writes=48)
