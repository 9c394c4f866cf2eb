"""Which calls the kernels serve, and why not the others."""

from meshwright.descriptions import Call
from meshwright_kernels_cpu.library import INSTRUCTION_SETS, instruction_set

_TORCH_AND_JAX_OPS = (
    "adapter_gradients", "attention", "decode_attention", "dequantize", "gated_activation", "gated_delta_rule",
    "fused_linear", "fused_linear_backward", "linear_cross_entropy", "matmul", "norm", "quantize", "quantized_matmul",
    "rotary", "short_convolution", "weight_gradient",
)  # fmt: skip
#: The ops of each framework.
OPS = {
    "torch": _TORCH_AND_JAX_OPS,
    "jax": _TORCH_AND_JAX_OPS,
    "numpy": ("quantize", "dequantize"),
}
#: The float dtypes that the library reads.
FLOATS = ("float32", "bfloat16")
#: The `Format` in weights.h of two codes to a byte.
FOUR_BIT = 1
#: Each quantizer's `Format` in weights.h. That of a dense weight is 0.
FORMATS = {
    **dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq", "mxfp4", "nvfp4", "int4-zp"), FOUR_BIT),
    **dict.fromkeys(("int8", "int8-zp"), 2),
    "fp8": 3,
}
#: The quantizers that have zero points, and what weights.h adds to their `Format`.
ZERO_POINTS = dict.fromkeys(("int4-zp", "int8-zp"), 8)
_WRITTEN_FORMATS = {"nf4", "nf4-dq", "fp4", "fp4-dq", "int8"}
# Above this sum of the adapters' ranks, a library's matmuls are as fast.
_MAX_TOTAL_RANK = 96


def multiplies_bf16() -> bool:
    """Whether the library's large matmuls are the fastest that this processor has for bf16."""
    return INSTRUCTION_SETS[instruction_set()] == "avx512-bf16"


def cpu_declines(call: Call) -> str | None:
    """Why the CPU kernel cannot serve this call, or None if it can."""
    if call.device != "cpu":
        return f"the arrays are on a {call.device} device"
    if call.dtype not in FLOATS:
        return f"it takes f32 and bf16, not {call.dtype}"
    if not call.plain:
        return "it takes no tensor subclass"
    if call.op == "matmul" and call.framework == "jax" and ("stacked" not in call.features or call.dtype != "float32"):
        return "in JAX it is only for decoding in f32, where XLA would copy a weight out of its stack"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.features & {"adapter", "no_input"}:
        return "it keeps an adapter apart from its weight"
    if call.op in ("fused_linear", "fused_linear_backward", "weight_gradient"):
        if "many" in call.features:
            return "it takes up to 8 weights"
        if call.dtype == "bfloat16" and not multiplies_bf16():
            return "in bf16 it needs AVX-512's instructions for that, and leaves AMX to the framework's matmul"
        if call.dtype == "float32" and call.op == "weight_gradient":
            return "in f32 the framework's matmul is as fast"
    if call.op in ("quantized_matmul", "dequantize") and call.features - {*FORMATS, *FLOATS}:
        return f"it reads only {', '.join(FORMATS)}"
    if call.op == "adapter_gradients":
        if call.framework == "jax" and call.dtype != "float32" and not multiplies_bf16():
            return "in bf16, XLA is faster by fusing these matmuls with their neighbours"
        unsupported = call.features - {*FLOATS, "high_rank"}
        if unsupported or not 0 < call.width <= _MAX_TOTAL_RANK:
            return f"it takes up to 8 adapters in f32 or bf16, of up to {_MAX_TOTAL_RANK} ranks together"
    if call.op == "quantize" and call.features - _WRITTEN_FORMATS:
        return "it writes only nf4, fp4 and int8, without `fit`"
    if call.op == "decode_attention" and call.features - {"paged", "window", "sinks", "softcap", "wider_values"}:
        return "it reads no quantized cache"
    return None
