"""bitsandbytes' layouts. `config["recorded"]` is the [quant] in meshwright.json, if we wrote the files.

| Codes | Beside them |
|---|---|
| 4 bits, as one column | `.absmax`, `.quant_map`, `.quant_state.bitsandbytes__<format>`, and two `.nested_` arrays |
| int8, in their own shape | `SCB` and `weight_format`, in the layer |
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.quantized import four_bit_levels
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized import QUANT_STATE
from meshwright_layers.hf.quantized.methods.own_layout import ColumnWeight
from meshwright_layers.hf.quantized.stored_weight import At, Format, StoredWeight

_FOUR_BIT_FORMATS = ("nf4", "fp4")
_FOUR_BIT_ARRAYS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


@dataclass(frozen=True, kw_only=True)
class _FourBitWeight(ColumnWeight):
    """Its blocks run on from row to row, so they are cut into the largest equal parts that never cross one.

    Attributes:
        state: bitsandbytes' `quant_state`.
        has_our_table: Whether we wrote its nested scales, with factors of 1 and no offset.
    """

    state: dict[str, Any]
    has_our_table: bool

    @property
    def format(self) -> Format:
        return Format(self.state["quant_type"], math.gcd(self.state["blocksize"], self.shape[-1]))

    def read_scales(self, quantizer: Quantizer, at: At) -> tuple[Array, Array | None]:
        assert quantizer.block_size is not None
        scales, table = self._absmax()
        scales = np.repeat(scales, self.state["blocksize"] // quantizer.block_size)
        return scales[: math.prod(self.shape) // quantizer.block_size].reshape(self.shape[0], -1), table

    def _absmax(self) -> tuple[Array, Array | None]:
        absmax = self.files.read(f"{self.name}.absmax")
        if "nested_blocksize" not in self.state:
            return absmax.astype(np.float32), None
        table = self.files.read(f"{self.name}.nested_quant_map").astype(np.float32)
        if self.has_our_table:
            return absmax, table
        factors = self.files.read(f"{self.name}.nested_absmax").astype(np.float32)
        factors = np.repeat(factors, self.state["nested_blocksize"])
        return table[absmax] * factors[: absmax.size] + np.float32(self.state["nested_offset"]), None


@dataclass(frozen=True, kw_only=True)
class _Int8Weight(ColumnWeight):
    @property
    def format(self) -> Format:
        return Format("int8", None)

    def read_scales(self, quantizer: Quantizer, at: At) -> tuple[Array, None]:
        absmax = self.files.read(self.name.removesuffix("weight") + "SCB").astype(np.float32)
        return absmax.reshape(self.shape[0], 1) * (1 / 127), None


def obstacle(config: dict[str, Any]) -> None:
    return None


def not_applied(config: dict[str, Any]) -> list[str]:
    return ["activations"] if config.get("load_in_8bit") else []


def weight_names(files: TensorFiles) -> list[str]:
    four_bit = [key.partition(QUANT_STATE)[0] for key in files.shapes if QUANT_STATE in key]
    return four_bit + [key.removesuffix("SCB") + "weight" for key in files.shapes if key.endswith(".SCB")]


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    layer = name.removesuffix(".weight")
    if f"{layer}.SCB" in files.shapes:
        tiling_key = f"{layer}.weight_format"
        if tiling_key in files.shapes and files.read(tiling_key):
            raise ValueError("its int8 weights are tiled for one kind of GPU, as old bitsandbytes did")
        return _Int8Weight(files=files, keys=(name, f"{layer}.SCB", tiling_key), shape=files.shapes[name], name=name)

    state_keys = [name + QUANT_STATE + format_name for format_name in _FOUR_BIT_FORMATS]
    state_key = next((key for key in state_keys if key in files.shapes), state_keys[0])
    state = json.loads(files.read(state_key).tobytes())
    out_features, in_features = state["shape"]
    if in_features % 2:
        raise ValueError("its rows have an odd length, and share bytes")
    levels = files.read(f"{name}.quant_map")
    if not np.allclose(levels, four_bit_levels(state["quant_type"]), rtol=0, atol=1e-4):
        raise ValueError(f"its levels are not those of {state['quant_type']}")
    return _FourBitWeight(
        files=files,
        keys=(state_key, *(name + ending for ending in _FOUR_BIT_ARRAYS)),
        shape=(out_features, in_features),
        name=name,
        state=state,
        has_our_table=(config["recorded"] or {}).get("name") == f"{state['quant_type']}-dq",
    )
