"""Which calls the kernels serve, and why not the others. It imports no framework until a call names one."""

import os
from importlib.util import find_spec
from pathlib import Path

from meshwright.accelerators import interpreting
from meshwright.descriptions import Call
from meshwright.installing import how_to_install
from meshwright_kernels_gpu.chips import Chip

_TENSOR_CORE_OPS = ("attention", "decode_attention", "gated_delta_rule", "grouped_matmul", "quantized_matmul")
#: The public ops that have a Triton kernel.
OPS = (
    *_TENSOR_CORE_OPS,
    "gated_activation",
    "linear_cross_entropy",
    "norm",
    "rotary",
    "scaled_matmul",
    "short_convolution",
    "softmax",
)
#: The ops that only the layers call, from inside their own passes.
INNER_OPS = ("adapter_gradients", "dequantize")
#: The op of each of NVIDIA's kernels, and the frameworks that offer it.
VENDORS = {
    "cudnn": ("attention", ("torch", "jax")),
    "cublas": ("scaled_matmul", ("torch", "jax")),
    "cutlass": ("grouped_matmul", ("torch",)),
}

#: How each quantizer's codes are read.
CODES = {
    **dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq", "mxfp4", "nvfp4", "int4-zp"), "nibbles"),
    **dict.fromkeys(("int8", "int8-zp"), "int8"),
    "fp8": "fp8",
}
#: The quantizers that have zero points.
ZERO_POINTS = ("int4-zp", "int8-zp")
# A program holds a whole row of these ops.
_MAX_WIDTHS = {"attention": 256, "decode_attention": 256, "norm": 2**14, "rotary": 2**10, "softmax": 2**15}
# A program of the delta rule holds all the rows of the state, and any number of its columns.
_MAX_KEY_DIM = 128
_FLOATS = ("float16", "bfloat16", "float32")
_WEIGHT_FEATURES = {*CODES, *_FLOATS, "adapter"}
_DECODE_FEATURES = {"paged", "window", "sinks", "softcap", "int8", "fp8", "nf4", "fp4"}
_INTERPRET = "MESHWRIGHT_INTERPRET=1 would interpret it on the CPU"


def triton_obstacle(framework: str) -> str | None:
    """Why no Triton kernel can run on this machine, or None if they can."""
    if interpreting():
        return None
    if not _has_driver("/dev/kfd"):
        return f"this machine has no GPU; {_INTERPRET}"
    if framework == "jax" and find_spec("jax_triton") is None:
        return f"jax_triton is not installed. {how_to_install('jax', 'jax_triton')}"
    return None


def triton_declines(call: Call) -> str | None:
    """Why the Triton kernel cannot serve this call, or None if it can."""
    if call.device != "cuda" and not (call.device == "cpu" and interpreting()):
        return f"the arrays are on a {call.device} device, and not on a GPU"
    if call.op == "gated_delta_rule":
        if call.width > _MAX_KEY_DIM:
            return f"it takes keys of at most {_MAX_KEY_DIM}"
    elif call.width > _MAX_WIDTHS.get(call.op, call.width) or "wider_values" in call.features:
        return f"it takes rows of at most {_MAX_WIDTHS[call.op]}, and no values wider than the keys"
    if call.op == "dequantize" and not call.features & CODES.keys():
        return "no weight is quantized"
    if "high_rank" in call.features:
        return "at this rank, a library's products are as fast"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.op in ("quantized_matmul", "grouped_matmul", "dequantize") and call.features - _WEIGHT_FEATURES:
        return f"it reads only {', '.join(CODES)}"
    if call.op == "decode_attention" and call.features - _DECODE_FEATURES:
        return "it reads only dense caches, and those in int8, fp8, nf4 or fp4"
    chip = _gpu_of(call)
    if chip is not None and chip.obstacle:
        return chip.obstacle
    if call.op == "scaled_matmul":
        return None if chip is None or chip.has_fp8 else f"{chip.name} has no product of these FP8 formats"
    if call.dtype not in _FLOATS:
        return f"it does not take {call.dtype}"
    uses_tensor_cores = call.op in (*_TENSOR_CORE_OPS, "adapter_gradients") or "adapter" in call.features
    if call.dtype == "float32" and uses_tensor_cores and chip is not None:
        return "its products run on tensor cores, which take f16 and bf16 but not f32 in full"
    return None


def vendor_obstacle() -> str | None:
    return None if _has_driver() else "this machine has no NVIDIA GPU"


def vendor_declines(call: Call) -> str | None:
    """Why cuDNN, cuBLAS or CUTLASS cannot serve this call, or None if it can."""
    min_capability = {"attention": 80, "scaled_matmul": 89, "grouped_matmul": 90}[call.op]
    chip = _gpu_of(call)
    if chip is None or chip.capability < min_capability:
        return f"it needs arrays on an NVIDIA GPU of compute capability {min_capability / 10} or more"
    if call.op == "scaled_matmul":
        is_supported = call.features == {"float8_e4m3fn"} and call.width % 16 == 0
        return None if is_supported else "it takes a second matrix in E4M3, and rows that are multiples of 16 long"
    if call.op == "grouped_matmul":
        if chip.capability >= 110:
            return f"PyTorch has no such kernel for {chip.name}"
        is_supported = call.dtype == "bfloat16" and not call.features and call.width % 8 == 0
        return None if is_supported else "it takes unquantized weights in bf16, with rows that are multiples of 8 long"
    if unsupported := sorted(call.features - {"causal"}):
        return f"it takes only plain and causal attention, and this call has {', '.join(unsupported)}"
    if call.dtype not in ("float16", "bfloat16") or call.width % 8 or call.width > 128:
        return f"on {chip.name} it takes f16 and bf16, with head sizes that are multiples of 8 up to 128"
    return None


def _gpu_of(call: Call) -> Chip | None:
    if call.device != "cuda":
        return None
    from meshwright_kernels_gpu.launching import chip_at

    return chip_at(call.framework, call.index)


def _has_driver(*other_files: str) -> bool:
    """Look for a GPU's device files, in Linux or WSL. Windows has none to look for."""
    return os.name == "nt" or any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg", *other_files))
