"""Our own layers are made of ops, and need only to be told the plan's settings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules import walk
from meshwright.preparation import Preparation
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.nn.rotary import KEYS, Rotary
from meshwright_layers.nn.transformer.attention import MultiHeadAttention
from meshwright_layers.nn.transformer.dense import Dense
from meshwright_layers.nn.transformer.mlp import LayerNormMLP
from meshwright_layers.nn.transformer.norm import LayerNorm
from meshwright_layers.nn.transformer.softmax import Softmax
from meshwright_layers.transforms.swapping import Swap, attending_of, kernels_of


def find_swaps(preparation: Preparation) -> list[Swap]:
    plan = preparation.plan
    is_described = DESCRIBED.get(preparation.model) is not None
    return [
        Swap(path, op, detail, partial(setattr, module, name, value))
        for path, module in walk(preparation.model)
        for op, detail, name, value in _settings(module, plan, is_described)
    ]


def _settings(module: Any, plan: Plan, is_described: bool) -> Iterator[tuple[str, str, str, Any]]:
    """What each serves, how to say so, and the attribute with its value."""
    ops = [
        op for kind, op in ((Dense, "matmul"), (LayerNorm, "norm"), (Softmax, "softmax")) if isinstance(module, kind)
    ]
    if isinstance(module, MultiHeadAttention):
        ops += ["rotary"] * (module.rotary is not None)
        yield "attention", "the attention op", "attending", (attending := attending_of(plan))
        if module.causal and attending.forget:
            yield "attention.forget", "forgetful causal masking", "attending", attending
        if module.rotary is not None and plan.rotary is not None and not is_described:
            rotary = _changed(module.rotary, plan.rotary)
            rotary.frequencies(module.head_dim)
            yield "[rotary]", f"{rotary.kind} rotary", "rotary", rotary
    if isinstance(module, LayerNormMLP):
        ops += ["gated_activation"] * module.is_gated
        if size := plan.model.mlp_chunk:
            yield "model.mlp_chunk", f"{size} tokens at a time", "chunk", size
    for op in ops:
        yield op, f"the {op} op", "kernels", kernels_of(plan)


def _changed(rotary: Rotary, options: Any) -> Rotary:
    given = options.model_dump(exclude_none=True)
    if (kind := given.pop("name", rotary.kind)) == rotary.kind:
        return replace(rotary, **given)
    if "trained" in KEYS[kind] and not rotary.trained:
        raise UsageError(
            f'rotary.name = "{kind}" stretches the context that a layer was trained for, which this one does not '
            f'say. Build it with Rotary(kind="{kind}", trained=...).'
        )
    if kind != "default" and "factor" not in given:
        raise UsageError(f'rotary.name = "{kind}" needs to know how far to stretch. Set rotary.factor.')
    kept: Any = {"theta": rotary.theta, "share": rotary.share, "interleaved": rotary.interleaved}
    return Rotary(kind=kind, trained=rotary.trained * ("trained" in KEYS[kind]), **kept | given)
