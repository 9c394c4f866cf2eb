"""FP8 weights with a scale for each block of 128 x 128, as DeepSeek and Qwen publish them, or one for the tensor."""

from typing import Any

from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.published import Tile
from meshwright_layers.hf.quantized.stored_weight import StoredWeight
from meshwright_layers.hf.quantized.tiled import ByteWeight, FourBitFloats, tile_of

_DEFAULT_TILE = (128, 128)


def obstacle(config: dict[str, Any]) -> str | None:
    return None if config.get("fmt", "e4m3") == "e4m3" else f"weights in {config['fmt']}, and only E4M3 is read"


def not_applied(config: dict[str, Any]) -> list[str]:
    return ["activations", "the KV cache"] if config.get("kv_cache_scheme") else ["activations"]


def weight_names(files: TensorFiles) -> list[str]:
    names = []
    for name, dtype in files.dtypes.items():
        if dtype.name == "int8":
            is_quantized = _scales_key(files, name) in files.shapes
        else:
            is_quantized = dtype.name == "float8_e4m3fn" or f"{name}_scale_inv" in files.shapes
        if is_quantized:
            names.append(name)
    return names


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    shape = files.shapes[name]
    dtype = files.dtypes[name].name
    if len(shape) < 2 or dtype not in ("int8", "float8_e4m3fn"):
        raise ValueError(f"it is {dtype} of the shape {shape}, and should be a matrix in E4M3")
    scales_key = _scales_key(files, name)
    arrays: dict[str, Any] = {"files": files, "keys": (name, scales_key), "codes_key": name, "scales_key": scales_key}
    if dtype == "int8":  # DeepSeek-V4's experts: two 4-bit floats in each byte.
        shape = (*shape[:-1], 2 * shape[-1])
        rows, columns = tile_of(files, scales_key, shape, [])
        if files.dtypes[scales_key].itemsize != 1:
            raise ValueError(f"its 4-bit codes have scales in {files.dtypes[scales_key].name}, and not in E8M0")
        return FourBitFloats(**arrays, shape=shape, codes="mxfp4", block_rows=rows, block_size=columns)
    declared: Tile = tuple(config.get("weight_block_size") or _DEFAULT_TILE)  # type: ignore[assignment]
    rows, columns = tile_of(files, scales_key, shape, [declared])
    return ByteWeight(**arrays, shape=shape, codes="fp8", block_rows=rows, block_size=columns)


def _scales_key(files: TensorFiles, name: str) -> str:
    """Each publisher has its own name for them. All multiply the codes, even those called inverse."""
    keys = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        keys += [name.removesuffix("weight") + ending for ending in ("qscale_weight", "scale")]
    return next((key for key in keys if key in files.shapes), keys[0])
