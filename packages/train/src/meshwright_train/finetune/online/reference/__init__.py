"""The reference of a KL term: the model as the run began. Only what trains is copied, so with LoRA it is small."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from meshwright.modules import Module, backend_of

#: Gives a context in which the model has the weights that it began with.
InitialWeights = Callable[[], AbstractContextManager[None]]


def keep_initial_weights(model: Module) -> InitialWeights:
    """Copy a loaded model's trainable parameters, before a checkpoint is restored into them."""
    if backend_of(model).NAME == "torch":
        from . import torch

        return torch.keep_initial_weights(model)
    from . import jax

    return jax.keep_initial_weights(model)
