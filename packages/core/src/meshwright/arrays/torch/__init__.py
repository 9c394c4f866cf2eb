"""The array namespace for PyTorch, and the thread-local modes that PyTorch kernels must know of."""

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

__all__ = [
    "are_plain",
    "autocast",
    "exact",
    "is_concrete",
    "is_transformed",
    "launch_recorder",
    "selective_checkpointing",
]

clip = torch.clamp  # The standard one is made of masks and copies.
# Each layer calls these two, and `__getattr__` is slow.
astype = standard.astype
zeros = torch.zeros

_PANEL_COLUMNS_PER_THREAD = 256
_FEWEST_PANEL_ROWS = 128


class _SelectiveCheckpointing(threading.local):
    is_on = False


class _LaunchRecorder(threading.local):
    on_launch: Any = None


#: Its `is_on` is true under selective gradient checkpointing, in a block that saves only some results. A kernel should
#: then run as one custom op, whose result can be saved as a whole.
selective_checkpointing = _SelectiveCheckpointing()
#: While a step is recorded for replay on a CPU, its `on_launch` is a callback. A native kernel passes it a function
#: that repeats the launch, and the launch's tensors.
launch_recorder = _LaunchRecorder()


def __getattr__(name: str) -> Any:
    return getattr(standard, name)


def bitcast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.view(dtype)


def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.detach()


def lookup(table: Any, indices: torch.Tensor) -> torch.Tensor:
    if indices.is_cpu or not is_local(indices):
        rows = torch.asarray(table, device=indices.device)
    else:
        rows = _device_table(table.tobytes(), table.shape, indices.device)
    if rows.shape[1:] != (2,) or torch.compiler.is_compiling():
        return rows[indices.long()]
    # Gathering a pair as one 64-bit word is five times faster on CPU than indexing rows.
    words = rows.view(torch.int64).view(-1).expand(*indices.shape[:-1], -1)
    return words.gather(-1, indices.long()).unsqueeze(-1).view(torch.float32)


@cache
@torch.inference_mode(False)
def _device_table(table: bytes, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Upload a table only once, since the host waits for each upload."""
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
    """Whether a tensor's values can be read now: it is not on the meta device, and nothing is being compiled.

    Args:
        x: A tensor.
    """
    return not (torch.compiler.is_compiling() or x.is_meta)


def is_local(x: torch.Tensor) -> bool:
    return is_concrete(x) and are_plain(x) and not is_transformed()


def are_plain(*values: Any) -> bool:
    """Whether no value is of a tensor subclass, such as DTensor, which may have no memory of its own.

    Args:
        *values: Anything. Only tensors count, and an `nn.Parameter` is plain.
    """
    for x in values:
        if isinstance(x, torch.Tensor) and type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
            return False
    return True


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is on, which work on torch's own operations and on no kernel.

    torch has no public way to ask.
    """
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def exact(x: torch.Tensor) -> Any:
    """A context that turns autocast off, so that matmuls keep their inputs' precision.

    Args:
        x: A tensor on the device whose autocast is meant.
    """
    if not _autocasts(x):
        return nullcontext()
    if torch.compiler.is_compiling():
        return torch.autocast(x.device.type, enabled=False)
    return _NoAutocast(device_kind(x))


class _NoAutocast:
    """Turns autocast off in eager code where it is on. torch's own context takes longer than a small op."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self.device, False)

    def __exit__(self, *error: object) -> None:
        torch.set_autocast_enabled(self.device, True)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """Cast a tensor as autocast would cast a matmul's input. Ops never cast by themselves.

    Args:
        x: A floating tensor. In f64, or outside autocast, it is returned as it is.
    """
    dtype = torch.get_autocast_dtype(device_kind(x)) if _autocasts(x) else x.dtype
    return x if x.dtype in (dtype, torch.float64) else x.to(dtype)


def _autocasts(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(device_kind(x))


def gemm(a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    if form == "nt" and (panel := _panel_width(a, b)):
        y = a.new_empty((len(a), len(b)))
        for rows, columns in zip(b.split(panel), y.split(panel, dim=1), strict=True):
            torch.mm(a, rows.T, out=columns)
        return y
    return (a.T if form == "tn" else a) @ (b.T if form == "nt" else b)


def _panel_width(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """How many columns of `a @ b.T` to compute at a time. None for all.

    In f32, MKL is a quarter slower on a wide result than on panels of it.
    """
    if not (a.is_cpu and a.dtype == torch.float32) or torch.is_grad_enabled() or not is_local(a) or _autocasts(a):
        return None
    width = _PANEL_COLUMNS_PER_THREAD * max(2, torch.get_num_threads())
    return width if len(a) >= _FEWEST_PANEL_ROWS and len(b) > 2 * width and are_plain(b) else None


def gemm_as(dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    if a.itemsize == 2 and dtype == torch.float32 and has_f32_output_matmul(a.device.type):
        return torch.mm(a.T if form == "tn" else a, b.T if form == "nt" else b, dtype)
    return gemm(a, b, form).to(dtype)


def gemm_add(total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor, form: str = "nn") -> torch.Tensor:
    a = a.T if form == "tn" else a
    b = b.T if form == "nt" else b
    if total is None:
        return a @ b
    if total.dtype != a.dtype:
        return total.add_(a @ b)
    # oneDNN, which takes the 16-bit matmuls, would copy a result with gaps out and back.
    return total.addmm_(a, b) if total.itemsize > 2 or total.is_contiguous() else total.addmm(a, b)
