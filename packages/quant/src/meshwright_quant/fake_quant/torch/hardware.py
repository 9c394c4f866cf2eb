"""The hardware's int8 and FP8 matmuls. torch has only private names for them, which are used here alone.

Each kind has a first-use check on a device: it is compared with its emulation, which takes its place if it fails.
"""

import logging
from functools import cache, partial

import torch
from torch import Tensor

from meshwright.accelerators import cpu
from meshwright.arrays import Array
from meshwright.errors import summary
from meshwright_quant.fake_quant import MX_BLOCK, Rounded, emulated_matmul, rescale

_log = logging.getLogger("meshwright.quant")


def has_fp8(device: torch.device, blocks: bool) -> bool:
    needed = (10, 0) if blocks else (8, 9)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= needed


def has_int8(device: torch.device) -> bool:
    """On other CPUs torch has only a plain loop, which is 60 times slower than the emulation in f32."""
    return device.type == "cuda" or (device.type == "cpu" and "avx512_vnni" in cpu.features())


def dense_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.T


def rounded_matmul(a: Rounded, b: Rounded, emulate: bool) -> Array:
    is_empty = 0 in (*a.codes.shape, *b.codes.shape)
    if emulate or is_empty or not _has_native_matmul(a.codes.device, a.codes.dtype, _scaling_of(a)):
        return emulated_matmul(a, b, dense_matmul)
    return _native_matmul(a, b)


def _scaling_of(matrix: Rounded) -> str:
    """What has a scale of its own."""
    if matrix.blocks:
        return "blocks"
    return "rows" if matrix.scales.ndim else "tensor"


def _native_matmul(a: Rounded, b: Rounded) -> Array:
    rows = a.codes.shape[0]
    columns = b.codes.shape[0]
    if a.codes.dtype == torch.int8:
        sums = torch._int_mm(_padded(a.codes, 32, 16), _padded(b.codes, 16, 16).T)
        return rescale(sums[:rows, :columns], a, b)
    scaled_mm = partial(torch._scaled_mm, out_dtype=torch.float32)
    if a.blocks:
        left = _padded(a.codes, 128, 128)
        right = _padded(b.codes, 128, 128)
        return scaled_mm(left, right.T, _swizzled(a.scales), _swizzled(b.scales))[:rows, :columns]
    left = _padded(a.codes, 1, 16)
    right = _padded(b.codes, 16, 16)
    if not a.scales.ndim:
        return scaled_mm(left, right.T, a.scales, b.scales)[:, :columns]
    # Scaled afterwards: torch's own scaling by rows takes only some dtypes, on some GPUs.
    one = a.scales.new_ones(())
    return rescale(scaled_mm(left, right.T, one, one)[:, :columns], a, b)


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to multiples of these sizes."""
    padding = (0, -x.shape[1] % columns, 0, -x.shape[0] % rows)
    if any(padding):
        x = torch.nn.functional.pad(x.view(torch.uint8), padding).view(x.dtype)
    return x.contiguous()


def _swizzled(scales: Tensor) -> Tensor:
    """Biased exponents as cuBLAS reads them: in tiles of 128 rows by 4 blocks, with rows 32 apart side by side."""
    exponents = _padded((scales.view(torch.int32) >> 23).to(torch.uint8), 128, 4)
    tiles = exponents.view(exponents.shape[0] // 128, 4, 32, exponents.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_native_matmul(device: torch.device, dtype: torch.dtype, scaling: str) -> bool:
    exists = has_int8(device) if dtype == torch.int8 else has_fp8(device, scaling == "blocks")
    return exists and _passes_check(device, dtype, scaling)


@cache
def _passes_check(device: torch.device, dtype: torch.dtype, scaling: str) -> bool:
    """The values are large, since some CPUs saturate their int8 sums."""

    def operand(rows: int, dtype: torch.dtype) -> Rounded:
        values = torch.arange(rows * 160, device=device, dtype=torch.float32).view(rows, -1).square().sin()
        scales = {"tensor": values[0, 1], "rows": values[:, :1], "blocks": values[:, ::MX_BLOCK]}[scaling]
        return Rounded((127 * values).to(dtype), torch.exp2((3 * scales).round()), scaling == "blocks")

    a = operand(133, dtype)
    b = operand(41, dtype if dtype == torch.int8 else torch.float8_e4m3fn)
    try:
        expected = emulated_matmul(a, b, dense_matmul)
        if (_native_matmul(a, b) - expected).norm() < 1e-3 * expected.norm():
            return True
        problem = "its result is wrong"
    except (RuntimeError, ValueError) as error:
        problem = summary(error)
    _log.warning("The %s product by %s failed its check on %s (%s), and is emulated.", dtype, scaling, device, problem)
    return False
