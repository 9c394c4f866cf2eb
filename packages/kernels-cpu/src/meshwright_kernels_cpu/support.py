"""Which calls the kernels serve, and why not the others."""

from meshwright.descriptions import Call

_IN_BOTH = (
    *("attention", "decode_attention", "dequantize", "gated_activation", "linear_cross_entropy", "norm", "quantize"),
    *("quantized_matmul", "rotary"),
)
#: For each framework. XLA fuses the adapters' products with their neighbours, which makes a step faster than ours do.
OPS = {"torch": ("adapter_gradients", *_IN_BOTH), "jax": _IN_BOTH, "numpy": ("quantize", "dequantize")}
FLOATS = ("float32", "bfloat16")
#: Each quantizer's `Format` in weights.h.
FORMATS = {**dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq"), 1), "int8": 2, "fp8": 3}
# With more, a library's products are as fast.
_MOST_RANKS = 96


def cpu_declines(call: Call) -> str | None:
    if call.device != "cpu":
        return f"the arrays are on a {call.device} device"
    if call.dtype not in FLOATS:
        return f"it takes f32 and bf16, not {call.dtype}"
    if not call.plain:
        return "it takes no tensor subclass"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.features & {"adapter", "no_input"}:
        return "it keeps an adapter apart from its weight"
    if call.op in ("quantized_matmul", "dequantize") and call.features - {*FORMATS, *FLOATS}:
        return f"it reads only {', '.join(FORMATS)}"
    if call.op == "adapter_gradients" and (call.features - {*FLOATS, "high_rank"} or not 0 < call.width <= _MOST_RANKS):
        return f"it takes up to 8 adapters in f32 or bf16, of up to {_MOST_RANKS} ranks together"
    if call.op == "quantize" and call.features - (FORMATS.keys() - {"fp8"}):
        return "it writes only the 4-bit formats and int8, without `fit`"
    if call.op == "decode_attention" and call.features - {"paged", "window", "softcap", "wider_values"}:
        return "it reads no quantized cache"
    return None
