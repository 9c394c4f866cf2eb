"""compressed-tensors, which LLM Compressor writes. Each layer's arrays show which of the config's schemes it has."""

import math
from typing import Any

from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.bit_fields import count_words
from meshwright_layers.hf.quantized.published import Tile, activation_order_key, integer_format
from meshwright_layers.hf.quantized.stored_weight import StoredWeight, UnsupportedError, check_array
from meshwright_layers.hf.quantized.tiled import ByteWeight, FourBitFloats, PackedIntegers, tile_of

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_ENDINGS = ("", "_packed", "_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")
_BYTE_DTYPES = ("int8", "float8_e4m3fn")
# A rotation anywhere else is not in the weights, and must be computed in each pass.
_FUSED_LOCATIONS = ("weight_input", "weight_output")


def obstacle(config: dict[str, Any]) -> str | None:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        return f"sparse weights in the format {sparsity}"
    for scheme in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(use["location"] not in _FUSED_LOCATIONS for use in scheme["apply"]):
            return "transforms that rotate its activations"
    for scheme in _schemes(config):
        if not scheme.get("weights"):
            continue
        name = scheme.get("format") or config.get("format")
        if name in ("dense", "fakequant"):
            return "dense weights that are yet to be rounded, as without save_compressed=True"
        if name not in _FORMATS:
            return f"weights in the format {name}"
    return None


def not_applied(config: dict[str, Any]) -> list[str]:
    found = []
    if any(scheme.get("input_activations") or scheme.get("output_activations") for scheme in _schemes(config)):
        found.append("activations")
    if config.get("kv_cache_scheme"):
        found.append("the KV cache")
    return found


def weight_names(files: TensorFiles) -> list[str]:
    names = []
    for key, dtype in files.dtypes.items():
        if key.endswith((".weight_packed", ".weight_scale")):
            names.append(key.rpartition("_")[0])
        elif key.endswith(".weight") and dtype.name in _BYTE_DTYPES:
            names.append(key)
    return list(dict.fromkeys(names))


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    schemes = [scheme["weights"] for scheme in _schemes(config) if scheme.get("weights")]
    codes_key = f"{name}_packed" if f"{name}_packed" in files.shapes else name
    dtype = files.dtypes[codes_key].name
    shape = _dense_shape(files, name, codes_key)
    scales_key = f"{name}_scale"
    block_rows, block_size = tile_of(files, scales_key, shape, map(_tile, schemes))
    zero_points_key = f"{name}_zero_point" if f"{name}_zero_point" in files.shapes else None
    fields: dict[str, Any] = {
        "files": files,
        "keys": tuple(name + ending for ending in _ENDINGS if name + ending in files.shapes),
        "shape": shape,
        "block_rows": block_rows,
        "block_size": block_size,
        "codes_key": codes_key,
        "scales_key": scales_key,
    }
    groups_key = activation_order_key(files, f"{name}_g_idx", shape[-1], block_size)

    if dtype in ("uint8", "float8_e4m3fn"):
        if groups_key or (zero_points_key and files.read(zero_points_key).astype("float32").any()):
            raise UnsupportedError(f"{name} in floats with zero points, or in activation order")
        return _open_floats(files, name, fields)
    if zero_points_key is None and not any(scheme.get("symmetric", True) for scheme in schemes):
        raise KeyError(f"{name}_zero_point")
    fields |= {"zero_points_key": zero_points_key, "groups_key": groups_key}
    bits = _packed_bits(files, codes_key, shape, schemes) if dtype == "int32" else _unpacked_bits(schemes)
    if zero_points_key is not None:
        _check_zero_points(files, zero_points_key, scales_key, bits)
    is_plain_int8 = bits > 4 and not (zero_points_key or groups_key)
    codes = "int8" if is_plain_int8 else integer_format(bits)
    if dtype == "int32":
        return PackedIntegers(**fields, codes=codes, bits=bits)
    if dtype != "int8":
        raise ValueError(f"it has scales, but is stored as {dtype}")
    return ByteWeight(**fields, codes=codes)


def _open_floats(files: TensorFiles, name: str, fields: dict[str, Any]) -> StoredWeight:
    if files.dtypes[fields["codes_key"]].name == "float8_e4m3fn":
        return ByteWeight(**fields, codes="fp8")
    scales_dtype = files.dtypes[fields["scales_key"]].name
    if scales_dtype in ("uint8", "float8_e8m0fnu"):
        return FourBitFloats(**fields, codes="mxfp4")
    if scales_dtype != "float8_e4m3fn":
        raise ValueError(f"its 4-bit floats have scales in {scales_dtype}, and neither in E4M3 nor in E8M0")
    global_scale_key = f"{name}_global_scale"
    if math.prod(files.shapes[global_scale_key]) not in (1, math.prod(fields["shape"][:-2])):
        raise ValueError(f"{global_scale_key} should have one value for each matrix")
    return FourBitFloats(**fields, codes="nvfp4", global_scale_key=global_scale_key)


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A group that is only a preset's name and a list of targets is in no saved model."""
    return [scheme for scheme in (config.get("config_groups") or {}).values() if isinstance(scheme, dict)]


def _tile(scheme: dict[str, Any]) -> Tile:
    if structure := scheme.get("block_structure"):
        rows, columns = map(int, structure.split("x")) if isinstance(structure, str) else structure
        return rows, columns
    group_size = scheme.get("group_size") or -1
    return 1, group_size if group_size > 0 else None


def _dense_shape(files: TensorFiles, name: str, codes_key: str) -> tuple[int, ...]:
    stored = files.shapes[codes_key]
    dtype = files.dtypes[codes_key].name
    if len(stored) < 2:
        raise ValueError(f"it has the shape {stored}, and should be a matrix")
    if dtype == "int32":
        return tuple(files.read(f"{name}_shape").tolist())
    return (*stored[:-1], 2 * stored[-1]) if dtype == "uint8" else stored


def _integer_widths(schemes: list[dict[str, Any]]) -> list[int]:
    return [scheme.get("num_bits", 8) for scheme in schemes if scheme.get("type", "int") == "int"]


def _packed_bits(files: TensorFiles, key: str, shape: tuple[int, ...], schemes: list[dict[str, Any]]) -> int:
    for bits in _integer_widths(schemes):
        if 1 <= bits <= 8 and files.shapes[key] == (*shape[:-1], count_words(shape[-1], bits)):
            return bits
    raise ValueError(f"its codes of the shape {files.shapes[key]} fit {shape} at no num_bits in the config")


def _unpacked_bits(schemes: list[dict[str, Any]]) -> int:
    """Narrower integers may be stored one to a byte. With several widths, any layer may have the widest."""
    return max(_integer_widths(schemes), default=8)


def _check_zero_points(files: TensorFiles, key: str, scales_key: str, bits: int) -> None:
    grid = files.shapes[scales_key]
    if files.dtypes[key].name == "int32":
        *stack, rows, blocks = grid
        check_array(files, key, (*stack, count_words(rows, bits), blocks))
    else:
        check_array(files, key, grid, "int8")
