"""Compiles the kernels for a GPU that is not there, from launches on meta tensors, and reads the binaries."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from meshwright import QuantizedArray, quantize
from meshwright_kernels_gpu import entries
from meshwright_kernels_gpu.chips import SHARED_KIB, Chip
from meshwright_kernels_gpu.launching import Launch, in_mode
from meshwright_kernels_gpu.tiles import Tile, table, tiles_for

# Tensor cores, by generation, and loads that are asynchronous or 16 bytes wide.
_INSTRUCTIONS = ("HMMA", "QMMA", "HGMMA", "QGMMA", "UTCHMMA", "UTCQMMA", "v_mfma", "LDGSTS", "LDG.E.128")


def binaries(architecture: str, ops: Sequence[str], *, first_only: bool = False) -> list[dict[str, Any]]:
    """Compile each tile of each kernel in each workload of these ops, and describe the binaries."""
    chip = Chip(architecture)
    rows = list[dict[str, Any]]()
    current = SimpleNamespace(sizes={}, workload="")
    target = GPUTarget("cuda", chip.capability, 32) if chip.capability else GPUTarget("hip", architecture, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: architecture, get_current_stream=lambda _: 0
    )

    def select_tile(kernel: str, variant: str, tile: Tile) -> bool:
        current.sizes = {key: getattr(tile, key) for key in table()[kernel]["sizes"]}
        return not first_only or tile == tiles_for(chip, kernel, variant)[0]

    def build(call: Launch, arguments: list[Any]) -> None:
        row = {
            "arch": architecture,
            "kernel": call.name,
            "label": f"`{call.name}`{current.workload}",
            "tile": current.sizes,
        }
        try:
            row |= _describe(call.kernel.warmup(*arguments, grid=call.grid, **call.keywords))
            is_too_large = row["shared"] > 1024 * SHARED_KIB[architecture]
            row["problem"] = f"{row['shared']} bytes are more than {architecture} can share" if is_too_large else None
        except Exception as error:
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            row["problem"] = f"it does not compile for {architecture}: {error}"
        rows.append(row)

    with (
        patch.object(type(triton.runtime.driver), "active", driver),
        in_mode(target=chip, instead=build, every_tile=select_tile),
    ):
        for op, label, work in _workloads():
            if op not in ops or (op == "scaled_matmul" and not chip.has_fp8):
                continue
            current.workload = label
            results = work(getattr(entries, op))
            output = results[0] if isinstance(results, tuple) else results
            if output.requires_grad:
                output.backward(torch.empty_like(output))
    return rows


def _describe(binary: Any) -> dict[str, Any]:
    if "cubin" in binary.asm:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "kernel.cubin")
            file.write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", str(file)]
            code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        code = binary.asm["amdgcn"]
        patterns = (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    registers, spilled = (int(re.findall(pattern, code)[0]) for pattern in patterns)
    used = [name for name in _INSTRUCTIONS if re.search(rf"\b{re.escape(name)}", code)]
    return {"shared": binary.metadata.shared, "registers": registers, "spilled": spilled, "instructions": used}


def _meta(*shape: int, dtype: Any = torch.bfloat16) -> Tensor:
    """A tensor without memory. One in bf16 or f32 requires a gradient."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype in (torch.bfloat16, torch.float32))


def _quantized(name: str, *shape: int, **options: Any) -> QuantizedArray:
    row = quantize(np.zeros((1, shape[-1]), np.float32), name, **options).converted(torch.from_numpy)
    codes, scales = (_meta(*shape[:-1], x.shape[-1], dtype=x.dtype) for x in (row.codes, row.scales))
    table = None if row.scale_table is None else _meta(*shape[:-2], 256, dtype=torch.float32)
    return QuantizedArray(codes, scales, shape[-1], row.quantizer, table)


def _attend(width: int, extras: dict[str, Any], kernel: Any) -> Any:
    arguments: dict[str, Any] = dict.fromkeys(("window", "segment_ids", "kv_segment_ids", "mask", "bias", "softcap"))
    arguments |= {"causal": True, "scale": 0.1, "q_offset": 0, "dropout": 0.0, "seed": 0, "return_lse": False}
    return kernel(_meta(2, 4096, 32, width), _meta(2, 4096, 8, width), _meta(2, 4096, 8, width), **arguments | extras)


def _decode(width: int, cache: Any, pages: Tensor | None, kernel: Any) -> Any:
    lengths = _meta(8, dtype=torch.int32)
    return kernel(_meta(8, 1, 8, 4, width), cache, cache, lengths, pages, window=None, softcap=None, scale=0.1)


def _workloads() -> Iterator[tuple[str, str, Callable[[Any], Any]]]:
    """Each op, a label, and what calls its kernel."""

    def calling(*arrays: Any, **options: Any) -> Callable[[Any], Any]:
        return lambda kernel: kernel(*arrays, **options)

    ids = _meta(2, 4096, dtype=torch.int32)
    scores = (1, 32, 4096, 4096)
    packed = {"segment_ids": ids, "kv_segment_ids": ids}
    for width in (64, 128, 256):
        for extras in ({}, packed):
            yield "attention", f", heads of {width}", partial(_attend, width, extras)
    branched = packed | {"branch_ids": ids, "kv_branch_ids": ids}
    windowed = branched | {"positions": ids, "kv_positions": ids, "window": 512}
    yield "attention", ", 128 with branches", partial(_attend, 128, branched)
    yield "attention", ", 128 with branches", partial(_attend, 128, windowed)
    everything = {"bias": _meta(*scores, dtype=torch.float32), "mask": _meta(*scores, dtype=torch.bool), "window": 512}
    everything |= packed | {"softcap": 9, "dropout": 0.1}
    yield "attention", ", 256 with every option", partial(_attend, 256, everything)
    for width in (128, 256):
        yield "decode_attention", "", partial(_decode, width, _meta(8, 4096, 8, width), None)
        paged_cache = _quantized("int8", 99, 16, 8, width)
        yield "decode_attention", "", partial(_decode, width, paged_cache, _meta(8, 256, dtype=torch.int32))
    gate = _meta(2, 4096, 32, dtype=torch.float32)
    delta_rule = _meta(2, 4096, 16, 128), _meta(2, 4096, 16, 128), _meta(2, 4096, 32, 128), gate, gate, ids, None
    yield "gated_delta_rule", "", calling(*delta_rule, scale=0.1, norm_eps=1e-6, return_state=False)
    yield "short_convolution", "", calling(_meta(2, 4096, 8192), _meta(8192, 4), None, ids, activation="silu")
    for name in ("nf4", "nf4-dq", "int8", "fp8"):
        for rows, label in ((1, ", few rows"), (64, ", some rows"), (4096, ", many rows")):
            yield "quantized_matmul", label, calling(_meta(rows, 4096), _quantized(name, 4096, 4096))
    for stack in (_meta(8, 4096, 4096), _quantized("nf4", 8, 4096, 4096)):
        yield "grouped_matmul", ", experts", calling(_meta(4096, 4096), stack, _meta(8, dtype=torch.int64))
    fp8 = _meta(4096, 4096, dtype=torch.float8_e4m3fn)
    scales = _meta(4096, dtype=torch.float32)
    yield "scaled_matmul", ", FP8", calling(fp8, fp8, scales, scales, dtype="bfloat16")
    head = _meta(4096, 4096), _meta(32000, 4096), _meta(4096, dtype=torch.int64)
    yield "linear_cross_entropy", "", calling(*head, bias=None, scale=1.0, softcap=None)
    frozen = head[0], head[1].detach(), head[2]
    yield "linear_cross_entropy", ", frozen head", calling(*frozen, bias=None, scale=1.0, softcap=None)
    for rank in (16, 32):
        a = _meta(rank, 4096, dtype=torch.float32)
        b = _meta(4096, rank, dtype=torch.float32)
        yield "dequantize", "", calling(_meta(0, 4096), _quantized("nf4", 4096, 4096), adapter=(a, b, 2.0))
        arrays = _meta(4096, rank), _meta(4096, 4096), None, _meta(4096, 4096), a, b
        yield "adapter_gradients", "", calling(*arrays, scales=(2.0,))
    for kind, bias in (("rmsnorm", None), ("layernorm", _meta(4096))):
        yield "norm", "", calling(_meta(4096, 4096), _meta(4096), bias, kind=kind, eps=1e-6, zero_centered=False)
    yield "gated_activation", "", calling(_meta(4096, 4096), _meta(4096, 4096), activation="silu")
    angles = _meta(1, 4096, 64, dtype=torch.float32).detach()
    yield "rotary", "", calling(_meta(2, 4096, 32, 128), angles, angles, interleaved=False)
    yield "softmax", "", calling(_meta(*scores), _meta(*scores, dtype=torch.bool), scale=0.1, causal=True)
