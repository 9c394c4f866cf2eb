"""Writes tiny checkpoints in the published quantized formats. Each writer returns the dense model that they stand for.

FP8 and compressed-tensors are written by their own libraries, and read by transformers, as MXFP4 is. GPTQ and AWQ take
a packer: a plain one from here, or their own library's.
"""

import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from oracles import stock


def save_dense(folder, family, *, fused=False, **changes):
    """With random biases for the experts too. `fused` stores those as the model holds them."""
    model = tiny.torch_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder, save_original_format=not fused)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def is_projection(name, tensor):
    return tensor.ndim >= 2 and "_proj" in name and not name.endswith("bias")


def rewrite(folder, tensors, quantization_config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=quantization_config)


def change_config(folder, **changes):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def read_by_transformers(folder, **options):
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in json.loads((folder / "config.json").read_text()):
        auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **options)


def fp8(folder, *, block=(32, 32), scale_fmt="float", dense=()):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        is_chosen = is_projection(name, tensor) and not any(part in name for part in dense)
        tensors |= writer.convert({name: tensor}) if is_chosen else {name: tensor}
    rewrite(folder, tensors, config.to_dict())
    config.dequantize = True
    model = read_by_transformers(folder, quantization_config=config)
    # Loading passes over the scales of experts that are stored fused.
    for name in (name for name in tensors if name.endswith("_proj") and f"{name}_scale_inv" in tensors):
        arrays = {"weight": tensors[name], "weight_scale_inv": tensors[f"{name}_scale_inv"]}
        model.get_parameter(name).data = Fp8Dequantize(None).convert(arrays)["weight"]
    return model


def mxfp4(folder):
    """Random codes and exponents, since transformers needs a GPU's kernels to round to them."""
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 125, shape, generator=generator).byte()
    rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    return read_by_transformers(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


def compressed_tensors(folder, *schemes, ignore=(), **config):
    """A scheme is a preset's name, or the keys of a `QuantizationScheme`. The scales are from each block's extremes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {}
    for number, scheme in enumerate(schemes):
        if isinstance(scheme, str):
            groups[f"group_{number}"] = ct.preset_name_to_scheme(scheme, ["Linear"])
        else:
            groups[f"group_{number}"] = ct.QuantizationScheme(**{"targets": ["Linear"]} | scheme)
    model = stock(folder)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore], **config)
    )
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("_scale"):
                parameter.data.fill_(1)
        arguments = getattr(getattr(module, "quantization_scheme", None), "weights", None)
        if arguments is None:
            continue
        low, high = _extremes(module.weight.detach(), arguments)
        global_scale = getattr(module, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.data.copy_(generate_gparam(low.min(), high.max()))
        scale, zero_point = calculate_qparams(low, high, arguments, global_scale=global_scale)
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero_point.reshape(module.weight_zero_point.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return _dense_copy(model, model.state_dict())


def _extremes(weight, arguments):
    """Of each tile that shares a scale."""
    rows, columns = weight.shape
    tile = {"tensor": (rows, columns), "channel": (1, columns), "block": arguments.block_structure}
    height, width = tile.get(arguments.strategy, (1, arguments.group_size))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def _dense_copy(model, state):
    copy = type(model)._from_config(model.config, attn_implementation="eager")
    copy.load_state_dict({name: state[name].float() for name in copy.state_dict()})
    return copy


def grouped_integers(folder, pack, config, *, dense=()):
    """GPTQ or AWQ. `pack(levels, zeros, scales, groups, config)` returns a layer's arrays, and its dense weight."""
    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    dense_tensors = dict(tensors)
    is_gpt2 = any("c_attn" in name for name in tensors)
    for name in list(tensors):
        is_chosen = is_projection(name, tensors[name]) or name.endswith(("c_attn.weight", "c_fc.weight"))
        if not is_chosen or any(part in name for part in dense):
            continue
        weight = tensors.pop(name).T if is_gpt2 else tensors.pop(name)
        width = weight.shape[1]
        groups = torch.arange(width) // (config["group_size"] if config["group_size"] > 0 else width)
        if config.get("desc_act"):
            groups = groups[rng.permutation(width)]
        arrays, rounded = pack(*_round_to_integers(weight, groups, config["bits"]), groups.int(), config)
        tensors |= {name.removesuffix("weight") + key: array for key, array in arrays.items()}
        dense_tensors[name] = rounded.T if is_gpt2 else rounded
    rewrite(folder, dense_tensors, None)
    model = read_by_transformers(folder)
    model = _dense_copy(model, model.state_dict())  # It may map the file, which is written again.
    rewrite(folder, tensors, config)
    return model


def _round_to_integers(weight, groups, bits):
    """Unsigned levels, and each group's zero point and f16 scale. No zero point is 0, which AutoGPTQ cannot store."""
    largest = 2**bits - 1
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([member.amin(1) for member in members], 1)
    high = torch.stack([member.amax(1) for member in members], 1)
    scales = ((high - low) / largest).half().float()
    zeros = (-low / scales).round().clamp(1, largest)
    return (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, largest), zeros, scales


def _dense(levels, zeros, scales, groups):
    return (levels - zeros[:, groups]) * scales[:, groups]


def _as_words(fields, bits):
    """Each row as one long number, whose lowest bits are its first field, in int32."""
    size = fields.shape[1] * bits // 8
    numbers = [sum(field << bits * place for place, field in enumerate(row)) for row in fields.long().tolist()]
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).reshape(len(fields), -1)


def pack_gptq(levels, zeros, scales, groups, config):
    stored_zeros = zeros if config.get("checkpoint_format") == "gptq_v2" else zeros - 1
    arrays = {
        "qweight": _as_words(levels, config["bits"]).T,
        "qzeros": _as_words(stored_zeros.T, config["bits"]),
        "scales": scales.T.half(),
        "g_idx": groups,
    }
    return arrays, _dense(levels, zeros, scales, groups)


def pack_awq(levels, zeros, scales, groups, config):
    def as_words(x):
        return _as_words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    arrays = {"qweight": as_words(levels), "qzeros": as_words(zeros), "scales": scales.T.half()}
    return arrays, _dense(levels, zeros, scales, groups)


def _linear(weight):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def _import_alone(package, module):
    """One module of a library whose `__init__` files need an older transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    parents = {}
    for path in [folder, *(init.parent for init in folder.glob("*/**/__init__.py"))]:
        name = ".".join(path.relative_to(folder.parent).parts)
        parents[name] = ModuleType(name)
        parents[name].__path__ = [str(path)]
    with mock.patch.dict(sys.modules, parents | {"awq.modules.triton.gemm": None}):
        return importlib.import_module(f"{package}.{module}")


def pack_by_auto_gptq(levels, zeros, scales, groups, config):
    library = _import_alone("auto_gptq", "nn_modules.qlinear.qlinear_cuda")
    outputs, inputs = levels.shape
    layer = library.QuantLinear(config["bits"], config["group_size"], inputs, outputs, bias=False)
    layer.pack(_linear(_dense(levels, zeros, scales, groups)), scales.clone(), zeros.clone(), groups)
    dense = layer(torch.eye(inputs)).T
    return layer.state_dict() | {"scales": layer.scales.half()}, dense


def pack_by_autoawq(levels, zeros, scales, groups, config):
    library = _import_alone("awq", "modules.linear.gemm")
    linear = _linear(_dense(levels, zeros, scales, groups))
    layer = library.WQLinear_GEMM.from_linear(linear, 4, config["group_size"], scales=scales.T, zeros=zeros.T)
    dense = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, config["group_size"])
    return layer.state_dict(), dense.T
