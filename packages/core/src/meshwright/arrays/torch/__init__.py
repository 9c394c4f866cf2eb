"""The namespace for torch tensors."""

import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import array_api_compat.torch as standard
import torch
from torch.autograd import forward_ad

from meshwright.accelerators import has_f32_output_matmul
from meshwright.arrays.torch.host_copies import derived as derived
from meshwright.arrays.torch.host_copies import host_value as host_value

__all__ = ["are_plain", "autocast", "exact", "is_concrete", "is_transformed", "recording", "selecting"]

clip = torch.clamp  # The standard one is made of masks and copies.
astype, zeros = standard.astype, torch.zeros  # Each layer calls these, and `__getattr__` is slow.


class _Selecting(threading.local):
    """On in a block that keeps only some results. A kernel that is then one custom op can be kept as a whole."""

    is_on = False


class _Recording(threading.local):
    """While a step is recorded, a native kernel gives `launched` a function that repeats it, and its tensors."""

    launched: Any = None


selecting = _Selecting()
recording = _Recording()


def __getattr__(name: str) -> Any:
    return getattr(standard, name)


def bitcast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.view(dtype)


def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.detach()


def lookup(table: Any, indices: torch.Tensor) -> torch.Tensor:
    is_plain = indices.is_cpu or not is_local(indices)
    rows = (
        torch.asarray(table, device=indices.device)
        if is_plain
        else _uploaded(table.tobytes(), table.shape, indices.device)
    )
    if rows.shape[1:] != (2,) or torch.compiler.is_compiling():
        return rows[indices.long()]
    # Gathering a pair as one 64-bit word is five times faster on CPU than indexing rows.
    words = rows.view(torch.int64).view(-1).expand(*indices.shape[:-1], -1)
    return words.gather(-1, indices.long()).unsqueeze(-1).view(torch.float32)


@cache
@torch.inference_mode(False)
def _uploaded(table: bytes, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Once, since the host waits for each upload."""
    return torch.frombuffer(bytearray(table), dtype=torch.float32).view(shape).to(device)


def take_along_axis(x: torch.Tensor, indices: torch.Tensor, axis: int = -1) -> torch.Tensor:
    return x.gather(axis, indices.long())


def count_at_most(ordered: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(ordered.contiguous(), x.contiguous(), out_int32=True, right=True)


def running_max(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.cummax(axis).values


def fused(function: Any) -> Any:
    return function


def device_of(x: torch.Tensor) -> torch.device:
    return x.device


def device_kind(x: torch.Tensor) -> str:
    return "cpu" if x.is_cpu else x.device.type  # To make a device object takes longer.


def is_concrete(x: torch.Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta)


def is_local(x: torch.Tensor) -> bool:
    return is_concrete(x) and are_plain(x) and not is_transformed()


def are_plain(*values: Any) -> bool:
    """Whether none is of a tensor subclass, which may have no memory of its own."""
    for x in values:
        if isinstance(x, torch.Tensor) and type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
            return False
    return True


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode autograd, which see through torch's own operations and through no kernel.

    torch has no public way to ask.
    """
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def exact(x: torch.Tensor) -> Any:
    if not _autocasts(x):
        return nullcontext()
    return (
        torch.autocast(x.device.type, enabled=False) if torch.compiler.is_compiling() else _NoAutocast(device_kind(x))
    )


class _NoAutocast:
    """For eager code where it is on. torch's own context takes longer than a small op."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self.device, False)

    def __exit__(self, *error: object) -> None:
        torch.set_autocast_enabled(self.device, True)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` in the dtype that autocast would give a product's input. Ops never cast by themselves."""
    dtype = torch.get_autocast_dtype(device_kind(x)) if _autocasts(x) else x.dtype
    return x if x.dtype in (dtype, torch.float64) else x.to(dtype)


def _autocasts(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(device_kind(x))


def gemm(a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    return (a.T if form == "tn" else a) @ (b.T if form == "nt" else b)


def gemm_as(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    if a.itemsize == 2 and dtype == torch.float32 and has_f32_output_matmul(a.device.type):
        return torch.mm(a.T if form == "tn" else a, b.T if form == "nt" else b, dtype)
    return gemm(a, b, form).to(dtype)


def gemm_add(total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    a = a.T if form == "tn" else a
    b = b.T if form == "nt" else b
    if total is None or total.dtype != a.dtype:
        return a @ b if total is None else total.add_(a @ b)
    # oneDNN, which takes the 16-bit products, would copy a result with gaps out and back.
    return total.addmm_(a, b) if total.itemsize > 2 or total.is_contiguous() else total.addmm(a, b)
