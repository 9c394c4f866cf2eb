"""Which calls the kernels serve, and why not the others. It imports no framework."""

from importlib.util import find_spec

from meshwright.accelerators import interpreting
from meshwright.descriptions import Call
from meshwright.installing import how_to_install

#: The ops that have a Pallas kernel.
OPS = ("attention", "decode_attention", "grouped_matmul", "matmul", "quantized_matmul")

#: How each quantizer's codes are read.
CODES = {**dict.fromkeys(("nf4", "nf4-dq", "fp4", "fp4-dq", "mxfp4", "nvfp4"), "nibbles"), "int8": "int8", "fp8": "fp8"}
_DECODE_FEATURES = {"paged", "window", "sinks", "softcap", "wider_values"}
_SPLASH_FEATURES = {"causal", "window", "segment_ids", "softcap", "narrower_values", "wider_values"}


def pallas_obstacle() -> str | None:
    """Why no Pallas kernel can run on this machine, or None if they can."""
    if interpreting() or find_spec("libtpu"):
        return None
    return f"libtpu is not installed; MESHWRIGHT_INTERPRET=1 would interpret it on the CPU. {how_to_install('libtpu')}"


def pallas_declines(call: Call) -> str | None:
    """Why the Pallas kernel cannot serve this call, or None if it can."""
    if call.device != "tpu" and not (call.device == "cpu" and interpreting()):
        return f"the arrays are on a {call.device} device, and not on a TPU"
    if call.dtype not in ("bfloat16", "float32"):
        return f"a TPU multiplies bfloat16 and float32, and not {call.dtype}"
    if "narrow_softmax" in call.features:
        return "it keeps its scores in f32"
    if call.op not in ("attention", "matmul") and call.features - _DECODE_FEATURES - CODES.keys():
        return f"of the quantized formats it reads only {', '.join(CODES)}"
    return None


def splash_declines(call: Call) -> str | None:
    if unsupported := sorted(call.features - _SPLASH_FEATURES):
        return f"it does not take {', '.join(unsupported)}"
    return pallas_declines(call)
