"""What extensions ask of PyTorch's devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from meshwright.modules.torch import has_bf16, local
from meshwright.modules.torch.stages import from_any_stage

NAME = "torch"
annotate = torch.profiler.record_function


def full_array(x: Any) -> Any:
    return from_any_stage(x)


def device_of(x: Any) -> Any:
    return local(x).device


def peak_memory(device: Any) -> int | None:
    return None if device.type == "cpu" else int(torch.accelerator.max_memory_allocated(device))


def matmul_benchmark(device: Any, size: int) -> Callable[[], Any]:
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    x = torch.ones(size, size, dtype=dtype, device=device)
    return lambda: float((x @ x)[0, 0])


@contextmanager
def profile(folder: Path, name: str) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    profiler.export_chrome_trace(str(folder / f"{name}.pt.trace.json"))
