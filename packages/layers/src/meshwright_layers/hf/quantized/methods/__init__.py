"""The methods that a config's `quantization_config` may name. Each is a module, which finds its weights by itself.

A layer is quantized if its arrays are, so no method reads the config's lists of layers.
"""

from typing import Any, Protocol

from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized import BITSANDBYTES, MESHWRIGHT
from meshwright_layers.hf.quantized.methods import awq, bitsandbytes, compressed_tensors, fp8, gptq, mxfp4, own_layout
from meshwright_layers.hf.quantized.stored_weight import StoredWeight


class Method(Protocol):
    """`config` is the `quantization_config`. A missing array raises KeyError, and any other damage ValueError."""

    def obstacle(self, config: dict[str, Any], /) -> str | None:
        """What the model has that cannot be read or computed here, as in "It has ...". None if it loads."""

    def not_applied(self, config: dict[str, Any], /) -> list[str]:
        """What else the config says is quantized, and here is not."""

    def weight_names(self, files: TensorFiles, /) -> list[str]:
        """The names of the dense tensors that the quantized weights stand for."""

    def open_weight(self, files: TensorFiles, config: dict[str, Any], name: str, /) -> StoredWeight:
        """One of those weights."""


METHODS: dict[str, Method] = {
    "fp8": fp8,
    "mxfp4": mxfp4,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    BITSANDBYTES: bitsandbytes,
    MESHWRIGHT: own_layout,
}
