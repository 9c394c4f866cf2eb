"""`model.dropout`: one rate for all of a model's dropout."""

import re

# Such as attention_dropout, hidden_dropout_prob and resid_pdrop.
_RATE = re.compile(r"(^|_)(dropout|pdrop)(_p|_prob|_rate|_ratio)?$")
# Dropping whole layers and shaking a router, which a plan cannot ask for.
_NOISE = re.compile(r"layerdrop$|drop_path_rate$|^(input_)?jitter_noise$")


def is_rate(name: str) -> bool:
    return bool(_RATE.search(name))


def set_rates(holder: object, rate: float) -> bool:
    """Set the rates that a config or module holds as plain numbers, and say whether it had any."""
    numbers = [name for name, value in vars(holder).items() if type(value) in (int, float)]
    for name in numbers:
        if is_rate(name):
            setattr(holder, name, float(rate))
        elif _NOISE.search(name):
            setattr(holder, name, 0.0)
    return any(map(is_rate, numbers))
