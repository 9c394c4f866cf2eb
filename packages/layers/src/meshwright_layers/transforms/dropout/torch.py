"""Dropout in torch modules."""

from torch import nn

from meshwright_layers.transforms.dropout import set_dropout_rates


def set_dropout(model: nn.Module, rate: float) -> bool:
    """Set every rate, and say whether the model has any."""
    has_dropout = False
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d):
            module.p = rate
            has_dropout = True
        has_dropout |= set_dropout_rates(module, rate)
        config = vars(module).get("config")
        if hasattr(config, "__dict__"):
            set_dropout_rates(config, rate)
    return has_dropout
