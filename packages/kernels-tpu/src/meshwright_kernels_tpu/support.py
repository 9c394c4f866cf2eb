"""Which calls the kernels serve, and why not the others. It imports no framework."""

from importlib.util import find_spec

from meshwright.accelerators import interpreting
from meshwright.descriptions import Call
from meshwright.installing import how_to_install

OPS = ("attention", "decode_attention", "grouped_matmul", "matmul", "quantized_matmul")

#: How each quantizer's codes are read.
CODES = {**dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq"), "nibbles"), "int8": "int8", "fp8": "fp8"}
_DECODING = {"paged", "window", "softcap", "wider_values"}
_SPLASH = {"causal", "window", "segment_ids", "softcap", "narrower_values", "wider_values"}


def pallas_obstacle() -> str | None:
    if interpreting() or find_spec("libtpu"):
        return None
    return f"libtpu is not installed; MESHWRIGHT_INTERPRET=1 would interpret it on the CPU. {how_to_install('libtpu')}"


def pallas_declines(call: Call) -> str | None:
    if call.device != "tpu" and not (call.device == "cpu" and interpreting()):
        return f"the arrays are on a {call.device} device, and not on a TPU"
    if call.dtype not in ("bfloat16", "float32"):
        return f"a TPU multiplies bfloat16 and float32, and not {call.dtype}"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.op not in ("attention", "matmul") and call.features - _DECODING - CODES.keys():
        return f"of the quantized formats it reads only {', '.join(CODES)}"
    return None


def splash_declines(call: Call) -> str | None:
    if others := sorted(call.features - _SPLASH):
        return f"it does not take {', '.join(others)}"
    return pallas_declines(call)
