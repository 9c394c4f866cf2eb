"""Registers this package's kernels, plan sections and transforms."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Kernel, Section, Transform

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
