"""gpt-oss's fused experts in MXFP4: `_blocks` is (experts, out, blocks, 16 bytes), and `_scales` their exponents."""

from typing import Any

from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.stored_weight import StoredWeight, check_array
from meshwright_layers.hf.quantized.tiled import FourBitFloats


def obstacle(config: dict[str, Any]) -> None:
    return None


def not_applied(config: dict[str, Any]) -> list[str]:
    return []


def weight_names(files: TensorFiles) -> list[str]:
    return [key.removesuffix("_blocks") for key in files.shapes if key.endswith("_blocks")]


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    codes_key = f"{name}_blocks"
    scales_key = f"{name}_scales"
    experts, out_features, blocks, block_bytes = files.shapes[codes_key]
    check_array(files, codes_key, files.shapes[codes_key], "uint8")
    check_array(files, scales_key, (experts, out_features, blocks), "uint8")
    return FourBitFloats(
        files=files,
        keys=(codes_key, scales_key),
        shape=(experts, out_features, 2 * blocks * block_bytes),
        transposed=True,
        codes="mxfp4",
        block_size=2 * block_bytes,
        codes_key=codes_key,
        scales_key=scales_key,
    )
