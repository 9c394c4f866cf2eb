"""Checks that a framework's bf16 matmul, which is oneDNN's or XLA's, uses a CPU's AMX tiles."""

import time

import numpy as np

from meshwright import Plan, start
from meshwright.arrays import Array, namespace
from meshwright_train.finetune.doctor.check import Check

# The tiles can multiply 16 times as much as the vectors can in f32. In bf16 the vectors gain twofold at most.
_LEAST_GAIN = 2.75
_SIZE = 1024
_TRIES = 12


def check(framework: str) -> Check:
    """By speed, since XLA does not say which instructions it takes."""
    with start(Plan(framework=framework, device="cpu")) as run:
        x = run.shard_batch(np.ones((_SIZE, _SIZE), np.float32))
        xp = namespace(x)
        gain = _matmul_seconds(x) / _matmul_seconds(xp.astype(x, xp.bfloat16))
    finding = f"A matmul runs at {gain:.1f} times f32's speed in bf16"
    if gain >= _LEAST_GAIN:
        return Check(f"{framework} AMX", "ok", f"{finding}, so it uses the CPU's tiles.")
    advice = f"Unset ONEDNN_MAX_CPU_ISA and XLA_FLAGS, and update {framework}. Linux allows the tiles from 5.16 on."
    return Check(f"{framework} AMX", "warning", f"{finding}, so it does not seem to use the CPU's tiles. {advice}")


def _matmul_seconds(x: Array) -> float:
    """The fastest try, since other checks run meanwhile."""
    seconds = []
    for _ in range(_TRIES):
        start_time = time.perf_counter()
        float(namespace(x).gemm(x, x, "nt")[0, 0])
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)
