"""Models that are stored quantized: as bitsandbytes stores them, or in our own layout.

Every array of a quantized weight W has a name that begins with W's. Its codes are stored as one column, under that
name itself, so that a reader which does not know the format fails on their shape.

| Layout | Beside the codes |
|---|---|
| bitsandbytes, 4 bits | `.absmax`, `.quant_map`, `.quant_state.bitsandbytes__<format>`, and two `.nested_` arrays |
| bitsandbytes, int8 | `SCB` and `weight_format`, in the layer. Its codes keep their shape. |
| ours | `.scales`, `.shape`, and for double quantization `.scale_table` |
"""

# The values of `quant_method` in config.json.
BITSANDBYTES = "bitsandbytes"
MESHWRIGHT = "meshwright"

QUANT_STATE = ".quant_state.bitsandbytes__"


def format_family(name: str) -> str:
    """A format's name without its double quantization. Formats of one family have the same codes."""
    return name.removesuffix("-dq")
