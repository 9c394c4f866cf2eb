"""Meshwright's own layers are made of ops, and need only to be told the plan's settings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules import Module, walk
from meshwright.preparation import Preparation
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.nn.rotary import KEYS, Rotary
from meshwright_layers.nn.transformer.attention import MultiHeadAttention
from meshwright_layers.nn.transformer.dense import Dense
from meshwright_layers.nn.transformer.mlp import LayerNormMLP
from meshwright_layers.nn.transformer.norm import LayerNorm
from meshwright_layers.nn.transformer.softmax import Softmax
from meshwright_layers.options import RotaryOptions
from meshwright_layers.transforms.swapping.swap import Swap, attention_settings, kernels_of

_OP_OF_LAYER = {Dense: "matmul", LayerNorm: "norm", Softmax: "softmax"}


def find_swaps(preparation: Preparation) -> list[Swap]:
    plan = preparation.plan
    is_pretrained = DESCRIBED.get(preparation.model) is not None
    rotary = None if is_pretrained else plan.section(RotaryOptions)  # `Pretrained` has put it into the config.
    return [swap for path, module in walk(preparation.model) for swap in _layer_swaps(path, module, plan, rotary)]


def _layer_swaps(path: str, module: Module, plan: Plan, rotary_options: RotaryOptions | None) -> Iterator[Swap]:
    def setting(op: str, detail: str, attribute: str, value: Any) -> Swap:
        return Swap(path, op, detail, partial(setattr, module, attribute, value))

    ops = [op for layer_class, op in _OP_OF_LAYER.items() if isinstance(module, layer_class)]
    if isinstance(module, MultiHeadAttention):
        attention = attention_settings(plan)
        yield setting("attention", "the attention op", "attention_op", attention)
        if module.causal and attention.forget:
            yield setting("attention.forget", "forgetful causal masking", "attention_op", attention)
        if module.rotary is not None:
            ops.append("rotary")
            if rotary_options is not None:
                rotary = _changed_rotary(module.rotary, rotary_options)
                rotary.frequencies(module.head_dim)  # It raises if the settings do not fit.
                yield setting("[rotary]", f"{rotary.kind} rotary", "rotary", rotary)
    if isinstance(module, LayerNormMLP):
        if module.is_gated:
            ops.append("gated_activation")
        if chunk_size := plan.model.mlp_chunk:
            yield setting("model.mlp_chunk", f"{chunk_size} tokens at a time", "chunk", chunk_size)
    for op in ops:
        yield setting(op, f"the {op} op", "kernels", kernels_of(plan))


def _changed_rotary(rotary: Rotary, options: RotaryOptions) -> Rotary:
    changes = options.model_dump(exclude_none=True)
    kind = changes.pop("name", rotary.kind)
    if kind == rotary.kind:
        return replace(rotary, **changes)
    needs_trained_length = "trained" in KEYS[kind]
    if needs_trained_length and not rotary.trained:
        raise UsageError(
            f'rotary.name = "{kind}" stretches the context that a layer was trained for, which this one does not '
            f'say. Build it with Rotary(kind="{kind}", trained=...).'
        )
    if kind != "default" and "factor" not in changes:
        raise UsageError(f'rotary.name = "{kind}" needs to know how far to stretch. Set rotary.factor.')
    inherited: dict[str, Any] = {
        "theta": rotary.theta,
        "share": rotary.share,
        "interleaved": rotary.interleaved,
        "trained": rotary.trained if needs_trained_length else 0,
    }
    return Rotary(kind=kind, **(inherited | changes))
