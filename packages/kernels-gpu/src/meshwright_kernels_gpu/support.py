"""Which calls the kernels serve, and why not the others. It imports no framework until a call names one."""

import os
from importlib.util import find_spec
from pathlib import Path

from meshwright.accelerators import interpreting
from meshwright.descriptions import Call
from meshwright.installing import how_to_install
from meshwright_kernels_gpu.chips import chip_at

_PRODUCTS = ("attention", "decode_attention", "grouped_matmul", "quantized_matmul")
OPS = (*_PRODUCTS, "gated_activation", "linear_cross_entropy", "norm", "rotary", "scaled_matmul", "softmax")
#: Those that only the layers call, from inside their own passes.
INNER_OPS = ("adapter_gradients", "dequantize")
#: The op of each of NVIDIA's kernels, and the frameworks that offer it.
VENDORS = {
    "cudnn": ("attention", ("torch", "jax")),
    "cublas": ("scaled_matmul", ("torch", "jax")),
    "cutlass": ("grouped_matmul", ("torch",)),
}

#: How each quantizer's codes are read.
CODES = {**dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq"), "nibbles"), "int8": "int8", "fp8": "fp8"}
# What a program holds whole.
_WIDEST = {"attention": 256, "decode_attention": 256, "norm": 2**14, "rotary": 2**10, "softmax": 2**15}
_FLOATS = ("float16", "bfloat16", "float32")
_INTERPRET = "MESHWRIGHT_INTERPRET=1 would interpret it on the CPU"


def triton_obstacle(framework: str) -> str | None:
    if interpreting():
        return None
    if not _has_driver("/dev/kfd"):
        return f"this machine has no GPU; {_INTERPRET}"
    if framework == "jax" and find_spec("jax_triton") is None:
        return f"jax_triton is not installed. {how_to_install('jax', 'jax_triton')}"
    return None


def triton_declines(call: Call) -> str | None:
    if call.device != "cuda" and not (call.device == "cpu" and interpreting()):
        return f"the arrays are on a {call.device} device, and not on a GPU"
    if call.width > _WIDEST.get(call.op, call.width) or "wider_values" in call.features:
        return f"it takes rows of at most {_WIDEST[call.op]}, and no values wider than the keys"
    if call.op == "dequantize" and not call.features & CODES.keys():
        return "no weight is quantized"
    if "high_rank" in call.features:
        return "at this rank, a library's products are as fast"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.op in ("quantized_matmul", "grouped_matmul", "dequantize") and call.features - {
        *CODES,
        *_FLOATS,
        "adapter",
    }:
        return f"it reads only {', '.join(CODES)}"
    if call.op == "decode_attention" and call.features - {"paged", "window", "softcap", "int8", "fp8", "nf4", "fp4"}:
        return "it reads only dense caches, and those in int8, fp8, nf4 or fp4"
    chip = chip_at(call.framework, call.index) if call.device == "cuda" else None
    if chip is not None and chip.obstacle:
        return chip.obstacle
    if call.op == "scaled_matmul":
        return None if chip is None or chip.has_fp8 else f"{chip.name} has no product of these FP8 formats"
    if call.dtype not in _FLOATS:
        return f"it does not take {call.dtype}"
    has_products = call.op in (*_PRODUCTS, "adapter_gradients") or "adapter" in call.features
    if call.dtype == "float32" and has_products and chip is not None:
        return "its products run on tensor cores, which take f16 and bf16 but not f32 in full"
    return None


def vendor_obstacle() -> str | None:
    return None if _has_driver() else "this machine has no NVIDIA GPU"


def vendor_declines(call: Call) -> str | None:
    least = {"attention": 80, "scaled_matmul": 89, "grouped_matmul": 90}[call.op]
    if call.device != "cuda" or (chip := chip_at(call.framework, call.index)).capability < least:
        return f"it needs arrays on an NVIDIA GPU of compute capability {least / 10} or more"
    if call.op == "scaled_matmul":
        is_taken = call.features == {"float8_e4m3fn"} and call.width % 16 == 0
        return None if is_taken else "it takes a second matrix in E4M3, and rows that are multiples of 16 long"
    if call.op == "grouped_matmul":
        if chip.capability >= 110:
            return f"PyTorch has no such kernel for {chip.name}"
        is_taken = call.dtype == "bfloat16" and not call.features and call.width % 8 == 0
        return None if is_taken else "it takes unquantized weights in bf16, with rows that are multiples of 8 long"
    if others := sorted(call.features - {"causal"}):
        return f"it takes only plain and causal attention, and this call has {', '.join(others)}"
    if call.dtype not in ("float16", "bfloat16") or call.width % 8 or call.width > 128:
        return f"on {chip.name} it takes f16 and bf16, with head sizes that are multiples of 8 up to 128"
    return None


def _has_driver(*others: str) -> bool:
    """Linux's device files, or those of WSL. Windows has none to look for."""
    return os.name == "nt" or any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg", *others))
