"""The optimizers in JAX."""

from typing import Any

import optax

from meshwright.adam import AdamOptions


def adamw(options: AdamOptions, lr: Any, decays: Any) -> Any:
    return optax.adamw(lr, *options.betas, eps=options.eps, weight_decay=options.weight_decay, mask=decays)
