"""The JAX decoder is made of ops already, and needs only the kernels' names."""

from functools import partial

from meshwright import UsageError
from meshwright.preparation import Preparation
from meshwright_layers.architectures.jax.decoder import Decoder
from meshwright_layers.swapping import Swap


def find_swaps(preparation: Preparation) -> list[Swap]:
    model, kernels = preparation.model, preparation.plan.kernels
    if not isinstance(model, Decoder):
        return [Swap("", None, "only PyTorch modules are probed; call meshwright.ops in this one")]
    if not kernels.swap:
        raise UsageError(
            'kernels.swap = false cannot apply to the JAX decoder, which is made of ops. Name "reference" kernels.'
        )
    apply = partial(model.set_attributes, kernels=kernels)
    return [Swap("", op, f"the {op} op", apply) for op in model.config.ops()]
