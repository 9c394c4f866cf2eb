"""Quantizes a model with a publisher's own library, in an environment of that library's, without Meshwright.

    python published_writers.py LIBRARY DENSE_FOLDER OUT

Each case gets a folder in OUT with the model, and a file beside it with the weights as the library reads them back.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

GPTQMODEL = {
    "gptq-4": {"bits": 4},
    "gptq-4-order": {"bits": 4, "desc_act": True, "sym": False, "act_group_aware": False},
    "gptq-3": {"bits": 3, "sym": False},
    "gptq-v2-2": {"bits": 2, "sym": False, "format": "gptq_v2"},
    "gptq-8-and-4": {"bits": 8, "dynamic": {r".*\.mlp\..*": {"bits": 4}}},
    "awq": {"bits": 4, "quant_method": "awq", "format": "gemm", "sym": False},
}
LLMCOMPRESSOR = ["W4A16", "W4A16_ASYM", "W8A16", "FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"]


def by_gptqmodel(dense, folder, settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    tokens = torch.randint(4, 200, (8, 64), generator=torch.Generator().manual_seed(0))
    calibration = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in tokens]
    config = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(dense), config, dtype=torch.float16)
    backend = BACKEND.AWQ_TORCH if "quant_method" in settings else BACKEND.GPTQ_TORCH
    model.quantize(calibration, backend=backend)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    layers = {name: module for name, module in loaded.named_modules() if hasattr(module, "qweight")}
    return {f"{name}.weight": layer(torch.eye(layer.in_features).half()).T for name, layer in layers.items()}


def by_llmcompressor(dense, folder, scheme):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(dense, dtype=torch.bfloat16)
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    decompressed = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = auto.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=decompressed)
    return {name: value for name, value in loaded.state_dict().items() if name.endswith("_proj.weight")}


if __name__ == "__main__":
    library, dense, out = sys.argv[1:]
    write = {"gptqmodel": by_gptqmodel, "llmcompressor": by_llmcompressor}[library]
    cases = GPTQMODEL if library == "gptqmodel" else {scheme: scheme for scheme in LLMCOMPRESSOR}
    for name, case in cases.items():
        folder = Path(out, name)
        weights = write(dense, folder, case)
        save_file({key: x.detach().contiguous() for key, x in weights.items()}, Path(out, f"{name}.safetensors"))
