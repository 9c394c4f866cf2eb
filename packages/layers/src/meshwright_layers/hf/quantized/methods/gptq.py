"""GPTQ, as AutoGPTQ and GPTQModel write it. Its arrays run along the input first, and the output second."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.bit_fields import count_words, read_fields, signed, unpack_fields
from meshwright_layers.hf.quantized.published import PublishedWeight, activation_order_key, find_tile, integer_format
from meshwright_layers.hf.quantized.stored_weight import At, StoredWeight, check_array, checked_scales

_WIDTHS = (2, 3, 4, 8)


@dataclass(frozen=True, kw_only=True)
class GroupedIntegers(PublishedWeight):
    """A layer's `qweight`, with `qzeros` and `scales` of (groups, out). AWQ has the same arrays in another order."""

    layer: str
    bits: int

    def read_scales(self, at: At, rows: slice) -> Array:
        key = f"{self.layer}.scales"
        groups, _ = self.files.shapes[key]
        return checked_scales(self.files.read(key, (slice(0, groups), rows)).T)


@dataclass(frozen=True, kw_only=True)
class _Weight(GroupedIntegers):
    """`is_v1` says that each zero point is stored less 1."""

    is_v1: bool

    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        key = f"{self.layer}.qweight"
        return signed(read_fields(lambda words: self.files.read(key, (words, rows)).T, columns, self.bits), self.bits)

    def read_zero_points(self, at: At, rows: slice) -> Array:
        words = self.files.read(f"{self.layer}.qzeros")
        if not self.is_v1:
            fields = unpack_fields(words, self.bits)
        elif self.bits == 3:
            fields = (unpack_fields(words, self.bits) + 1) & 7
        else:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. The carry repays that.
            ones = np.uint32(0xFFFFFFFF // (2**self.bits - 1))
            fields = unpack_fields(words.view(np.uint32) + ones, self.bits)
        return signed(fields[:, rows], self.bits).T


def obstacle(config: dict[str, Any]) -> str | None:
    if _layout(config) not in ("gptq", "gptq_v2"):
        return f"weights in the format {_layout(config)}, and only gptq and gptq_v2 are read"
    if config.get("bits") not in _WIDTHS:
        return f"bits = {config.get('bits')}, and GPTQ is read at 2, 3, 4 and 8"
    if config.get("rotation") or (config.get("meta") or {}).get("rotation"):
        return "transforms that rotate its activations"
    return None


def not_applied(config: dict[str, Any]) -> list[str]:
    return []


def weight_names(files: TensorFiles) -> list[str]:
    return [key.removesuffix("qweight") + "weight" for key in files.shapes if key.endswith(".qweight")]


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    layer = name.removesuffix(".weight")
    groups, out_features = files.shapes[f"{layer}.scales"]
    # GPTQModel's `dynamic` gives some layers another width.
    widths = [
        bits
        for bits in (config["bits"], *_WIDTHS)
        if files.shapes[f"{layer}.qzeros"] == (groups, count_words(out_features, bits))
    ]
    bits = widths[0] if widths else config["bits"]
    order_key = f"{layer}.g_idx"
    if config.get("desc_act") and order_key not in files.shapes:
        raise KeyError(order_key)
    (in_features,) = files.shapes.get(order_key) or (files.shapes[f"{layer}.qweight"][0] * 32 // bits,)
    check_array(files, f"{layer}.qweight", (count_words(in_features, bits), out_features), "int32")
    check_array(files, f"{layer}.qzeros", (groups, count_words(out_features, bits)), "int32")
    shape = (out_features, in_features)
    block_size = group_size(config, shape, groups)
    return _Weight(
        files=files,
        keys=tuple(f"{layer}.{ending}" for ending in ("qweight", "qzeros", "scales", "g_idx")),
        shape=shape,
        codes=integer_format(bits),
        block_size=block_size,
        groups_key=activation_order_key(files, order_key, in_features, block_size),
        layer=layer,
        bits=bits,
        is_v1=_layout(config) == "gptq",
    )


def group_size(config: dict[str, Any], shape: tuple[int, int], groups: int) -> int | None:
    """The columns that share a scale, in a layer that has so many groups. None is all of them."""
    size = config.get("group_size") or config.get("q_group_size") or -1
    _, columns = find_tile(shape, (shape[0], groups), [(1, size if size > 0 else None)])
    return columns


def _layout(config: dict[str, Any]) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
