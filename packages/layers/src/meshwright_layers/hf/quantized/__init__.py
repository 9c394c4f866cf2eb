"""Models that are stored quantized. `methods` has a file for each `quant_method` of config.json."""

# The values of `quant_method` that `meshwright quantize` writes.
BITSANDBYTES = "bitsandbytes"
MESHWRIGHT = "meshwright"

#: Where config.json has it. Early versions of compressed-tensors used the second.
CONFIG_KEYS = ("quantization_config", "compression_config")
QUANT_STATE = ".quant_state.bitsandbytes__"


def format_family(name: str) -> str:
    """A format's name without its double quantization. Formats of one family have the same codes."""
    return name.removesuffix("-dq")
