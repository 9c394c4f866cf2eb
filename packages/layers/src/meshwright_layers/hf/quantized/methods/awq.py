"""AWQ in AutoAWQ's GEMM layout: each int32 holds the 4-bit codes of eight outputs."""

from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.bit_fields import count_words, signed, unpack_fields
from meshwright_layers.hf.quantized.methods import gptq
from meshwright_layers.hf.quantized.published import integer_format
from meshwright_layers.hf.quantized.stored_weight import At, StoredWeight, UnsupportedError, check_array

_BITS = 4
_PER_WORD = 8


@dataclass(frozen=True, kw_only=True)
class _Weight(gptq.GroupedIntegers):
    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        return self._read_outputs(f"{self.layer}.qweight", rows, columns)

    def read_zero_points(self, at: At, rows: slice) -> Array:
        key = f"{self.layer}.qzeros"
        groups, _ = self.files.shapes[key]
        return self._read_outputs(key, rows, slice(0, groups))

    def _read_outputs(self, key: str, rows: slice, columns: slice) -> Array:
        first_word, skipped = divmod(rows.start, _PER_WORD)
        words = self.files.read(key, (columns, slice(first_word, count_words(rows.stop, _BITS))))
        # A word has its four even outputs, and then its four odd ones.
        halves = unpack_fields(words, _BITS).reshape(*words.shape, 2, _PER_WORD // 2)
        fields = halves.transpose(1, 3, 2, 0).reshape(_PER_WORD * words.shape[1], words.shape[0])
        return signed(fields[skipped : skipped + rows.stop - rows.start], _BITS)


def obstacle(config: dict[str, Any]) -> str | None:
    layout = str(config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm").lower()
    if config.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        return f"weights in the format {layout}, and only gemm is read"
    bits = config.get("bits", config.get("w_bit", _BITS))
    return None if bits == _BITS else f"bits = {bits}, and AWQ is read at 4"


def not_applied(config: dict[str, Any]) -> list[str]:
    return []


def weight_names(files: TensorFiles) -> list[str]:
    for key in files.shapes:
        # Where an MLP has no gate, AWQ divides the activation function's result, and not a weight before it.
        is_of_activation = key.endswith(".scales") and len(files.shapes[key]) == 1
        if is_of_activation and (files.read(key) != 1).any():
            raise UnsupportedError(f"{key}, which scales an activation function")
    return gptq.weight_names(files)


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    layer = name.removesuffix(".weight")
    groups, out_features = files.shapes[f"{layer}.scales"]
    in_features, _ = files.shapes[f"{layer}.qweight"]
    words = count_words(out_features, _BITS)
    check_array(files, f"{layer}.qweight", (in_features, words), "int32")
    check_array(files, f"{layer}.qzeros", (groups, words), "int32")
    shape = (out_features, in_features)
    return _Weight(
        files=files,
        keys=tuple(f"{layer}.{ending}" for ending in ("qweight", "qzeros", "scales")),
        shape=shape,
        codes=integer_format(_BITS),
        block_size=gptq.group_size(config, shape, groups),
        layer=layer,
        bits=_BITS,
    )
