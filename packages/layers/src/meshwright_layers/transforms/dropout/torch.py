"""Dropout in torch modules."""

from torch import nn

from meshwright_layers.transforms.dropout import set_rates


def set_dropout(model: nn.Module, rate: float) -> bool:
    """Set every rate, and say whether the model has any."""
    found = False
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d):
            module.p = rate
            found = True
        found |= set_rates(module, rate)
        if hasattr(config := vars(module).get("config"), "__dict__"):
            set_rates(config, rate)
    return found
