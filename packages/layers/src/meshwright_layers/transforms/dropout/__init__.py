"""`model.dropout`: one rate for all of a model's dropout."""

import re
from typing import Protocol

from meshwright import UsageError
from meshwright.modules import Module, backend_of

# Such as attention_dropout, hidden_dropout_prob and resid_pdrop.
_RATE_NAME = re.compile(r"(^|_)(dropout|pdrop)(_p|_prob|_rate|_ratio)?$")
# LayerDrop, stochastic depth and a router's jitter, which a plan cannot ask for.
_OTHER_NOISE_NAME = re.compile(r"layerdrop$|drop_path_rate$|^(input_)?jitter_noise$")


class Backend(Protocol):
    """How a framework's modules hold their dropout rates."""

    def set_dropout(self, model: Module, rate: float, /) -> bool: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def set_model_dropout(model: Module, rate: float) -> None:
    """Set every dropout rate in a model. A rate above 0 is refused if the model has no dropout."""
    has_dropout = backend(backend_of(model).NAME).set_dropout(model, rate)
    if rate and not has_dropout:
        raise UsageError(f"model.dropout = {rate} would do nothing, as this model has no dropout. Remove the key.")


def is_dropout_rate(name: str) -> bool:
    return bool(_RATE_NAME.search(name))


def set_dropout_rates(config_or_module: object, rate: float) -> bool:
    """Set the rates that it holds as plain numbers, turn other noise off, and say whether it had any rate."""
    names = [name for name, value in vars(config_or_module).items() if type(value) in (int, float)]
    for name in names:
        if is_dropout_rate(name):
            setattr(config_or_module, name, float(rate))
        elif _OTHER_NOISE_NAME.search(name):
            setattr(config_or_module, name, 0.0)
    return any(map(is_dropout_rate, names))
