"""The JAX decoder's head and experts need only the plan's settings. So do Flax's linear layers, for their product."""

from functools import partial
from typing import Any

from meshwright import UsageError, ops
from meshwright.modules import linear_sites
from meshwright.modules.jax import wrap_call
from meshwright.modules.jax.stock_layers import call_arguments, stock_layout, with_product
from meshwright.preparation import Preparation
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.models.jax.experts import SparseMLP
from meshwright_layers.transforms.swapping import Swap, kernels_of


def find_swaps(preparation: Preparation) -> list[Swap]:
    model, kernels = preparation.model, kernels_of(plan := preparation.plan)
    if plan.model.mlp_chunk and getattr(plan.section("precision"), "name", None) == "fp8-delayed":
        raise UsageError(
            "In JAX, fp8-delayed would add up the largest values of the chunks of model.mlp_chunk. Remove that key, "
            "or use another FP8 recipe."
        )
    if not isinstance(model, Decoder):
        stock = [site for site in linear_sites(model) if kernels.matmul and stock_layout(site.module)]
        swaps = [
            Swap(site.path, None, "multiplied by a product of its own, such as a dot_general")
            if site.layout.own_product
            else Swap(site.path, "matmul", "the matmul op", partial(_send, site.module, kernels.matmul))
            for site in stock
        ]
        return [Swap("", None, "only PyTorch modules are probed; use our layers or meshwright.ops in this one"), *swaps]
    if not kernels.swap:
        raise UsageError(
            'kernels.swap = false cannot apply to the JAX decoder, which is made of ops. Name "reference" kernels.'
        )
    named = partial(setattr, model, "kernels", kernels)
    swaps = [Swap("", "linear_cross_entropy", "the linear_cross_entropy op", named)]
    if isinstance(mlp := model.layers.mlp, SparseMLP):
        named = partial(setattr, mlp.experts, "kernels", kernels)
        swaps.append(Swap("layers.mlp.experts", "gated_activation", "the gated_activation op", named))
        if size := plan.model.mlp_chunk:
            chunked = partial(setattr, mlp, "chunk", size)
            swaps.append(Swap("layers.mlp", "model.mlp_chunk", f"{size} tokens at a time", chunked))
    return swaps


def _send(layer: Any, kernel: str | None) -> None:
    layer.meshwright_matmul = kernel
    wrap_call(layer, _by_matmul)


def _by_matmul(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What Flax's layer computes."""
    layout = stock_layout(layer)
    assert layout is not None
    inputs, _, out_sharding = call_arguments(*args, **kwargs)

    def product(x: Any) -> Any:
        arrays = x, layer.kernel[...], None if layer.bias is None else layer.bias[...]
        x, kernel, _ = layer.promote_dtype(arrays, dtype=layer.dtype)
        return ops.matmul(x, layout.as_matrix(kernel).mT, transposed=True, implementation=layer.meshwright_matmul)

    return with_product(layer, layout, product, inputs, out_sharding)
