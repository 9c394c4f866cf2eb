"""Sends a transformers model's attention to the op, if the model then computes what it did before."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from meshwright import UsageError
from meshwright.arrays.torch import autocast
from meshwright.errors import summary
from meshwright_layers.models.torch.proxy import is_close
from meshwright_layers.nn.attention_op import Attending
from meshwright_layers.transforms.swapping.torch.masks import CausalRule, make_mask

# Arguments that say again what the mask says, or do not concern the result.
_HARMLESS = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
# While probing: each module that reaches the op, with the arguments that the op knows nothing of.
_CALLERS: ContextVar[dict[nn.Module, set[str]]] = ContextVar("callers")
_PROBE = "meshwright_probe"
_RULE = tuple(field.name for field in fields(CausalRule))  # torch 2.11 cannot compile `vars`.


def use_op(model: Any, how: Attending) -> None:
    """transformers knows an attention by its name, so each set of settings has its own."""
    settings = [f"{key}_{value}" for key, value in vars(how).items() if value is not None and key != "kernel"]
    _switch(
        model, re.sub(r"\W+", "_", "_".join(["meshwright", how.kernel or "auto", *settings])), partial(_attend, how)
    )
    model.meshwright_attending = how


def keep_tokens_apart(twin: Any) -> None:
    """Make each token attend to itself alone."""

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **unused: Any) -> Any:
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None

    _switch(twin, f"{_PROBE}_apart", attend)


def _switch(model: Any, name: str, attend: Callable[..., Any]) -> None:
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask)
    model.set_attn_implementation(name)


def _attend(
    how: Attending,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalRule | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    value = autocast(value)
    q, k, v = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
    rule: dict[str, Any]
    if isinstance(attention_mask, CausalRule):
        rule = {"causal": True} | {name: getattr(attention_mask, name) for name in _RULE}
        if (caches := rule.pop("caches")) is not None:
            return caches.attend(how, q, k, v, window=rule["window"], scale=scaling, softcap=softcap).contiguous(), None
    elif attention_mask is None:
        rule = {"causal": getattr(module, "is_causal", True) if is_causal is None else is_causal}
    else:
        rule = {"mask" if attention_mask.dtype == torch.bool else "bias": attention_mask[..., : k.shape[1]]}
    if dropout:
        rule |= {"dropout": dropout, "seed": int(torch.randint(2**31, (), device="cpu"))}
    if how.forget and module.training and "forget_seed" not in rule:
        raise UsageError("attention.forget needs a causal mask, and this model's is another. Remove the key.")
    return how(q, k, v, scale=scaling, softcap=softcap, **rule).contiguous(), None


def _attend_and_tell(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    known = {"query", "key", "value", "attention_mask", "dropout", "scaling", "softcap", "is_causal", *_HARMLESS}
    given = {name for name, value in kwargs.items() if value is not None and value is not False}
    _CALLERS.get({}).setdefault(module, set()).update(given - known)
    return _attend(Attending("reference", decode="reference"), module, *args, **kwargs)


def probe(twin: Any, input_ids: Tensor) -> str | None:
    """Why the op cannot serve, or None. It leaves the twin using the op only if it can."""
    callers: dict[nn.Module, set[str]] = {}
    token = _CALLERS.set(callers)
    former = twin.config._attn_implementation
    try:
        reason = _compare(twin, input_ids, callers)
    except Exception as error:
        reason = f"it fails with the op ({summary(error)})"
    finally:
        _CALLERS.reset(token)
    if reason and twin.config._attn_implementation != former:
        twin.set_attn_implementation(former if former in ("eager", "sdpa") else "eager")
    return reason


@torch.no_grad()
def _compare(twin: Any, input_ids: Tensor, callers: dict[nn.Module, set[str]]) -> str | None:
    padding = torch.ones_like(input_ids)
    padding[-1, 2:4] = 0
    run = partial(twin, input_ids=input_ids, attention_mask=padding, use_cache=False)
    _switch(twin, _PROBE, _attend_and_tell)
    if twin.config._attn_implementation == _PROBE:
        run()
    if not callers:
        return "it does not use transformers' attention interface"
    # An argument can matter only in rows longer than the probe's, as sparse indices do.
    if unknown := set().union(*callers.values()):
        return f"it passes {', '.join(sorted(unknown))}, which the op does not have"

    # Each layer is compared on equal inputs, so that depth cannot amplify rounding.
    outputs: list[Any] = []
    agreements: list[bool] = []

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if twin.config._attn_implementation == _PROBE:
            outputs.append(output)
            return None
        ours = outputs.pop(0)
        got, wanted = (y[0] if isinstance(y, tuple) else y for y in (ours, output))
        agreements.append(is_close(got, wanted, 1e-4))
        return ours

    handles = [module.register_forward_hook(hook) for module in callers]
    try:
        with_op = run().logits
        twin.set_attn_implementation("eager")
        same = is_close(with_op, run().logits, 1e-5) and all(agreements) and not outputs
    finally:
        for handle in handles:
            handle.remove()
    twin.set_attn_implementation(_PROBE)
    return None if same else "it does not compute the attention op"
