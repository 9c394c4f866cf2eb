"""Takes 16-bit matmuls by way of f32, where torch's own loops would be 25 times slower. Both sum in f32."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.accelerators import cpu

_OPS = ("mm", "bmm", "addmm", "addmm_", "baddbmm")
# With fewer, as in decoding, the copies cost more than they save.
_FEWEST_ROWS = 8


def lacks_instructions(dtype: str) -> bool:
    """Whether this is a 16-bit dtype that an x86 CPU cannot multiply."""
    if "avx2" not in cpu.features():
        return False
    if dtype == "bfloat16":
        return not cpu.has_bf16()
    return dtype == "float16" and not cpu.features() & {"avx512_fp16", "amx_fp16"}


@contextmanager
def widening_matmuls(dtype: torch.dtype) -> Iterator[None]:
    """Inside, torch's CPU kernels for matmuls of this dtype are replaced, in the whole process."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name in _OPS:
            original = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
            library.impl(name, partial(_matmul, original, dtype, name.endswith("_")), "CPU", with_keyset=True)
    try:
        yield
    finally:
        del library  # That restores them.


def _matmul(
    original: Callable[..., Tensor], dtype: torch.dtype, in_place: bool, keys: Any, *arrays: Tensor, **factors: Any
) -> Tensor:
    left = arrays[-2]
    if any(x.dtype != dtype for x in arrays) or left.ndim < 2 or left.shape[-2] < _FEWEST_ROWS:
        return original(keys, *arrays, **factors)
    result = original(keys, *[x.float() for x in arrays], **factors)
    return arrays[0].copy_(result) if in_place else result.to(dtype)
