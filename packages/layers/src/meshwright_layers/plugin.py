"""Registers this package's kernels, plan sections and transforms."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Choice, Kernel, Section, Transform

MESHWRIGHT_API = 1

_PORTABLE_OPS = (
    "attention",
    "gated_activation",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "matmul",
    "norm",
    "quantized_matmul",
    "short_convolution",
)
# By transformers' `model_type`, the file in `models.jax.families` and the function that reads its config.
_FAMILIES = {
    "gemma2": "gemma2:read",
    "gemma3": "wrappers:read_gemma3",
    "gemma3_text": "gemma3:read",
    "gemma4": "wrappers:read",
    "gemma4_text": "gemma4:read",
    "gpt2": "gpt2:read",
    "gpt_oss": "gpt_oss:read",
    "granite": "granite:read",
    "granitemoehybrid": "granite:read_granite_4",
    "idefics3": "wrappers:read_smolvlm",
    "lfm2": "lfm2:read",
    "lfm2_vl": "wrappers:read",
    "llama": "llama:read",
    "llava": "wrappers:read",
    "ministral3": "ministral3:read",
    "mistral": "mistral:read",
    "mistral3": "wrappers:read",
    "mixtral": "mixtral:read",
    "olmo2": "olmo:read",
    "olmo3": "olmo:read",
    "phi3": "phi3:read",
    "qwen2": "qwen2:read",
    "qwen2_5_vl": "wrappers:read",
    "qwen2_5_vl_text": "qwen2:read",
    "qwen2_vl": "wrappers:read",
    "qwen2_vl_text": "qwen2:read",
    "qwen3": "qwen3:read",
    "qwen3_5": "wrappers:read",
    "qwen3_5_moe": "wrappers:read",
    "qwen3_5_moe_text": "qwen3_5:read_moe",
    "qwen3_5_text": "qwen3_5:read",
    "qwen3_moe": "qwen3_moe:read",
    "qwen3_vl": "wrappers:read",
    "qwen3_vl_moe": "wrappers:read",
    "qwen3_vl_moe_text": "qwen3_moe:read_vl",
    "qwen3_vl_text": "qwen3:read_vl",
    "smollm3": "smollm3:read",
    "smolvlm": "wrappers:read_smolvlm",
}


@hookimpl
def meshwright_model_families() -> Iterator[Choice]:
    for model_type, function in _FAMILIES.items():
        yield Choice(model_type, f"meshwright_layers.models.jax.families.{function}", requires=("jax",))


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for framework in ("torch", "jax"):
        for op in _PORTABLE_OPS:
            target = f"meshwright_layers.kernels.{framework}.{op}:{op}"
            yield Kernel("portable", target, op=op, frameworks=(framework,), requires=(framework,), opaque=False)
    for framework, package in (("torch", "kernels.torch"), ("jax", "kernels")):
        target = f"meshwright_layers.{package}.decode_attention:decode_attention"
        yield Kernel("portable", target, op="decode_attention", frameworks=(framework,), opaque=False)


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("model", "meshwright_layers.options:ModelOptions")
    yield Section("kernels", "meshwright_layers.options:KernelOptions", affects_result=False)
    yield Section("lora", "meshwright_layers.options:LoraOptions", optional=True)
    yield Section("attention", "meshwright_layers.options:AttentionOptions", optional=True)
    yield Section("rotary", "meshwright_layers.options:RotaryOptions", optional=True)
    yield Section("portable", "meshwright_layers.options:PortableOptions", optional=True, affects_result=False)
    yield Section("cache", "meshwright_layers.options:CacheOptions", affects_result=False)
    yield Section("generate", "meshwright_layers.options:GenerateOptions", affects_result=False)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform(
        "balance", "meshwright_layers.transforms.balance_loss:add_balance_loss", stage="kernels", section="model"
    )
    yield Transform("experts", "meshwright_layers.transforms.experts:unfuse_experts", stage="kernels", section="model")
    yield Transform("swap", "meshwright_layers.transforms.swapping:swap_modules", stage="kernels", section="kernels")
    yield Transform("towers", "meshwright_layers.transforms.towers:set_up_towers", stage="kernels", section="model")
    yield Transform("portable", "meshwright_layers.kernels:adopt", stage="kernels", section="kernels")
    yield Transform("lora", "meshwright_layers.transforms.lora:add_adapters", stage="adapters", section="lora")
    yield Transform(
        "save", "meshwright_layers.hf.save_pretrained:patch_save_pretrained", stage="adapters", section="model"
    )
    yield Transform(
        "remat",
        "meshwright_layers.transforms.gradient_checkpointing:add_gradient_checkpointing",
        stage="recomputation",
        section="model",
    )
    yield Transform(
        "dense", "meshwright_layers.transforms.swapping:check_dense_layers", stage="compilation", section="kernels"
    )
    yield Transform(
        "grouped", "meshwright_layers.transforms.experts:set_grouped_kernel", stage="compilation", section="kernels"
    )
