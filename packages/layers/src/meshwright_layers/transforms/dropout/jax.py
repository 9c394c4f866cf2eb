"""Dropout in NNX modules."""

from flax import nnx

from meshwright import UsageError
from meshwright_layers.transforms.dropout import set_dropout_rates


def set_dropout(model: nnx.Module, rate: float) -> bool:
    """Set every rate, and say whether the model has any."""
    modules = [module for _, module in nnx.iter_modules(model)]
    if rate and any(isinstance(module, nnx.MultiHeadAttention) and module.rngs is None for module in modules):
        raise UsageError(
            "model.dropout needs random streams, and nnx.MultiHeadAttention has none. Build it with dropout_rate."
        )
    has_dropout = False
    for module in modules:
        if isinstance(module, nnx.Dropout) and not getattr(module, "is_fixed", False):
            module.rate = rate
            has_dropout = True
        has_dropout |= set_dropout_rates(module, rate)
    return has_dropout
