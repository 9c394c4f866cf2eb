"""The int8 and FP8 products of the hardware. torch has only private names for them, which are used here alone.

Each kind is compared with its emulation when a device first needs it, and set aside if it fails.
"""

import logging
from functools import cache, partial

import torch
from torch import Tensor

from meshwright.arrays import Array
from meshwright.errors import summary
from meshwright_quant.fake_quant import MX_BLOCK, Rounded, emulate, rescale

_log = logging.getLogger("meshwright.quant")


def has_fp8(device: torch.device, blocks: bool) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= ((10, 0) if blocks else (8, 9))


def dense(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.T


def multiply(a: Rounded, b: Rounded, emulated: bool) -> Array:
    kind = "blocks" if a.blocks else "rows" if a.scales.ndim else "tensor"
    if emulated or 0 in (*a.codes.shape, *b.codes.shape) or not _serves(a.codes.device, a.codes.dtype, kind):
        return emulate(a, b, dense)
    return _natively(a, b)


def _natively(a: Rounded, b: Rounded) -> Array:
    rows = a.codes.shape[0]
    columns = b.codes.shape[0]
    if a.codes.dtype == torch.int8:
        return rescale(torch._int_mm(_padded(a.codes, 32, 16), _padded(b.codes, 16, 16).T)[:rows, :columns], a, b)
    product = partial(torch._scaled_mm, out_dtype=torch.float32)
    if a.blocks:
        left = _padded(a.codes, 128, 128)
        right = _padded(b.codes, 128, 128)
        return product(left, right.T, _tiled(a.scales), _tiled(b.scales))[:rows, :columns]
    left = _padded(a.codes, 1, 16)
    right = _padded(b.codes, 16, 16)
    if not a.scales.ndim:
        return product(left, right.T, a.scales, b.scales)[:, :columns]
    # Scaled afterwards: torch's own scaling by rows takes only some dtypes, on some GPUs.
    one = a.scales.new_ones(())
    return rescale(product(left, right.T, one, one)[:, :columns], a, b)


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to multiples of these sizes."""
    missing = 0, -x.shape[1] % columns, 0, -x.shape[0] % rows
    return (torch.nn.functional.pad(x.view(torch.uint8), missing).view(x.dtype) if any(missing) else x).contiguous()


def _tiled(scales: Tensor) -> Tensor:
    """Biased exponents as cuBLAS reads them: in tiles of 128 rows by 4 blocks, with rows 32 apart side by side."""
    exponents = _padded((scales.view(torch.int32) >> 23).to(torch.uint8), 128, 4)
    tiles = exponents.view(exponents.shape[0] // 128, 4, 32, exponents.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves(device: torch.device, dtype: torch.dtype, kind: str) -> bool:
    exists = device.type in ("cpu", "cuda") if dtype == torch.int8 else has_fp8(device, kind == "blocks")
    return exists and _is_right(device, dtype, kind)


@cache
def _is_right(device: torch.device, dtype: torch.dtype, kind: str) -> bool:
    """The values are large, since some CPUs saturate their int8 sums."""

    def operand(rows: int, dtype: torch.dtype) -> Rounded:
        values = torch.arange(rows * 160, device=device, dtype=torch.float32).view(rows, -1).square().sin()
        scales = {"tensor": values[0, 1], "rows": values[:, :1], "blocks": values[:, ::MX_BLOCK]}[kind]
        return Rounded((127 * values).to(dtype), torch.exp2((3 * scales).round()), kind == "blocks")

    a = operand(133, dtype)
    b = operand(41, dtype if dtype == torch.int8 else torch.float8_e4m3fn)
    try:
        wanted = emulate(a, b, dense)
        problem = None if (_natively(a, b) - wanted).norm() < 1e-3 * wanted.norm() else "its result is wrong"
    except (RuntimeError, ValueError) as error:
        problem = summary(error)
    if problem:
        _log.warning("The %s product by %s failed its check on %s (%s), and is emulated.", dtype, kind, device, problem)
    return problem is None
