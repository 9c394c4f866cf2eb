"""Swaps in JAX. The decoder's parts need only the plan's settings, and Flax's linear layers a matmul op."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from meshwright import Plan, UsageError, ops
from meshwright.modules import LABELS, Module, linear_sites, walk
from meshwright.modules.jax import wrap_call
from meshwright.modules.jax.stock_layers import call_arguments, call_with_matmul, stock_layout
from meshwright.modules.keys import Key
from meshwright.preparation import Preparation
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.options import KernelOptions
from meshwright_layers.transforms.swapping.swap import Swap, attention_settings, kernels_of

_MATMUL_KERNEL = Key[str]("matmul")


def find_swaps(preparation: Preparation) -> list[Swap]:
    plan = preparation.plan
    kernels = kernels_of(plan)
    if plan.model.mlp_chunk and getattr(plan.section("precision"), "name", None) == "fp8-delayed":
        raise UsageError(
            "In JAX, fp8-delayed would add up the largest values of the chunks of model.mlp_chunk. Remove that key, "
            "or use another FP8 recipe."
        )
    if isinstance(preparation.model, Decoder):
        config = preparation.model.config
        if config.layer_inputs is not None or any(attention.reuses_kv for attention in config.attentions):
            preparation.needs_all_blocks = (
                "a block needs more of the embeddings, or of the earlier blocks, than the hidden states"
            )
        return _decoder_swaps(preparation.model, plan, kernels)
    swaps = [Swap("", None, "only PyTorch modules are probed; use our layers or meshwright.ops in this one")]
    if kernels.matmul:
        swaps += _linear_swaps(preparation.model, kernels.matmul)
    return swaps


def _decoder_swaps(decoder: Decoder, plan: Plan, kernels: KernelOptions) -> list[Swap]:
    if not kernels.swap:
        raise UsageError(
            'kernels.swap = false cannot apply to the JAX decoder, which is made of ops. Name "reference" kernels.'
        )
    set_kernels = partial(setattr, decoder, "kernels", kernels)
    swaps = []
    if LABELS.get(decoder) is None:
        swaps.append(Swap("", "linear_cross_entropy", "the linear_cross_entropy op", set_kernels))
    for path, module in walk(decoder):
        for op in module.used_ops() if hasattr(module, "used_ops") else ():
            swaps += _part_swaps(path, module, op, plan, kernels)
    return swaps


def _part_swaps(path: str, part: Module, op: str, plan: Plan, kernels: KernelOptions) -> Iterator[Swap]:
    """What tells one of the decoder's parts the plan's settings for an op that it uses."""
    if op == "model.mlp_chunk":
        if chunk_size := plan.model.mlp_chunk:
            yield Swap(path, op, f"{chunk_size} tokens at a time", partial(setattr, part, "chunk", chunk_size))
        return
    if op != "attention":
        yield Swap(path, op, f"the {op} op", partial(setattr, part, "kernels", kernels))
    else:
        settings = attention_settings(plan)
        set_op = partial(setattr, part, "attention_op", settings)
        yield Swap(path, op, "the attention op", set_op)
        if settings.forget:
            yield Swap(path, "attention.forget", "forgetful causal masking", set_op)


def _linear_swaps(model: Module, kernel: str) -> list[Swap]:
    swaps = []
    for site in linear_sites(model):
        if not stock_layout(site.module):
            continue
        if site.layout.has_custom_matmul:
            swaps.append(Swap(site.path, None, "multiplied by a product of its own, such as a dot_general"))
        else:
            swaps.append(Swap(site.path, "matmul", "the matmul op", partial(_use_matmul_op, site.module, kernel)))
    return swaps


def _use_matmul_op(layer: Any, kernel: str) -> None:
    _MATMUL_KERNEL.set(layer, kernel)
    wrap_call(layer, _call_with_matmul_op)


def _call_with_matmul_op(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Computes what Flax's layer does."""
    layout = stock_layout(layer)
    assert layout is not None
    inputs, _, out_sharding = call_arguments(*args, **kwargs)

    def matmul(x: Any) -> Any:
        weight = layer.kernel[...]
        bias = None if layer.bias is None else layer.bias[...]
        x, weight, _ = layer.promote_dtype((x, weight, bias), dtype=layer.dtype)
        return ops.matmul(x, layout.as_matrix(weight).mT, transposed=True, implementation=_MATMUL_KERNEL.of(layer))

    return call_with_matmul(layer, layout, matmul, inputs, out_sharding)
