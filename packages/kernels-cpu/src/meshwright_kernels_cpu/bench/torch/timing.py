"""Checks the kernels on this CPU, measures its ceilings, and times the kernels beside their baselines."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from meshwright.accelerators.cpu import has_bf16, model_name
from meshwright.testing.benchmarks import check_ops, time_workloads
from meshwright_kernels_cpu.bench.torch.workloads import COLD_BYTES, normal, workloads
from meshwright_kernels_cpu.library import INSTRUCTION_SETS, instruction_set

# A shared machine's speed can halve from one second to the next, so the kernels and their baselines take short turns.
_ROUNDS = 7


def measure(names: Sequence[str]) -> dict[str, Any]:
    """Check and time the kernels of these ops, and return the report."""
    device = f"{model_name()}, {INSTRUCTION_SETS[instruction_set()]}, {torch.get_num_threads()} threads"
    checks = check_ops(names, "cpu", "torch", lambda case: not (case.op == "decode_attention" and case.quantized))
    times = time_workloads(workloads(names), _ceilings(), partial(_seconds, min_seconds=0.2), _ROUNDS)
    return {"device": device, "dtype": "bf16" if has_bf16() else "f32"} | checks | times


def _ceilings() -> dict[str, float]:
    """The peak FLOP/s and memory bandwidth of this CPU."""
    square = normal(2048, 2048)
    large = torch.ones(COLD_BYTES // 4)
    return {
        "operations": 2 * 2048**3 / _seconds(lambda: square @ square.T),
        "bytes": large.nbytes / _seconds(large.sum),
    }


def _seconds(work: Callable[[], Any], min_seconds: float = 1) -> float:
    """The median time of the calls that fit in `min_seconds`, after one call to warm up."""
    work()
    ends = [time.perf_counter()]
    while ends[-1] - ends[0] < min_seconds:
        work()
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends))
