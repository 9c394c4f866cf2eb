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
from meshwright.modules.keys import Key
from meshwright_layers.models.torch.proxy import is_close
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.transforms.swapping.torch.masks import CausalRule, make_mask

#: The settings of the attention op, on a model that uses it.
ATTENTION_SETTINGS = Key[AttentionOp]("attention_op")

_OP_ARGUMENTS = {"query", "key", "value", "attention_mask", "dropout", "scaling", "softcap", "s_aux", "is_causal"}
# Arguments that say again what the mask says, or do not concern the result.
_HARMLESS_ARGUMENTS = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
# While probing: each module that reaches the op, with the arguments that the op knows nothing of.
_CALLERS: ContextVar[dict[nn.Module, set[str]]] = ContextVar("callers")
_PROBE_NAME = "meshwright_probe"
_RULE_FIELDS = tuple(field.name for field in fields(CausalRule))  # torch 2.11 cannot compile `vars`.


def use_op(model: Any, settings: AttentionOp) -> None:
    """Switch the model to the op. transformers knows an attention by its name, so each set of settings has its own."""
    labels = [f"{key}_{value}" for key, value in vars(settings).items() if value is not None and key != "kernel"]
    name = "_".join(["meshwright", settings.kernel or "auto", *labels])
    _set_implementation(model, re.sub(r"\W+", "_", name), partial(_attend, settings))
    ATTENTION_SETTINGS.set(model, settings)


def keep_tokens_apart(proxy: Any) -> None:
    """Make each token attend to itself alone."""

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **unused: Any) -> Any:
        queries_per_kv_head = query.shape[1] // value.shape[1]
        return value.repeat_interleave(queries_per_kv_head, 1).transpose(1, 2).contiguous(), None

    _set_implementation(proxy, f"{_PROBE_NAME}_apart", attend)


def probe(proxy: Any, input_ids: Tensor) -> str | None:
    """Why the op cannot serve, or None. It leaves the proxy model using the op only if it can."""
    callers: dict[nn.Module, set[str]] = {}
    token = _CALLERS.set(callers)
    original = proxy.config._attn_implementation
    try:
        reason = _obstacle(proxy, input_ids, callers)
    except Exception as error:
        reason = f"it fails with the op ({summary(error)})"
    finally:
        _CALLERS.reset(token)
    if reason and proxy.config._attn_implementation != original:
        proxy.set_attn_implementation(original if original in ("eager", "sdpa") else "eager")
    return reason


def _set_implementation(model: Any, name: str, attend: Callable[..., Any]) -> None:
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask)
    model.set_attn_implementation(name)


def _attend(
    settings: AttentionOp,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalRule | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. `s_aux` are the sinks, and the second result would be the weights."""
    value = autocast(value)
    q, k, v = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
    scoring: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    masking: dict[str, Any]
    if isinstance(attention_mask, CausalRule):
        masking = {"causal": True} | {name: getattr(attention_mask, name) for name in _RULE_FIELDS}
        branches = masking.pop("branches")
        if branches is not None:
            masking |= {"branch_ids": branches.branch_ids, "positions": branches.positions}
        caches = masking.pop("caches")
        if caches is not None:
            return caches.attend(settings, q, k, v, window=masking["window"], **scoring).contiguous(), None
    elif attention_mask is None:
        masking = {"causal": getattr(module, "is_causal", True) if is_causal is None else is_causal}
    else:
        argument = "mask" if attention_mask.dtype == torch.bool else "bias"
        masking = {argument: attention_mask[..., : k.shape[1]]}
    if dropout:
        masking |= {"dropout": dropout, "seed": int(torch.randint(2**31, (), device="cpu"))}
    if settings.forget and module.training and "forget_seed" not in masking:
        raise UsageError("attention.forget needs a causal mask, and this model's is another. Remove the key.")
    return settings(q, k, v, **scoring, **masking).contiguous(), None


def _attend_and_record(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    given = {name for name, value in kwargs.items() if value is not None and value is not False}
    unknown = _CALLERS.get({}).setdefault(module, set())
    unknown |= given - _OP_ARGUMENTS - _HARMLESS_ARGUMENTS
    return _attend(AttentionOp("reference", decode="reference"), module, *args, **kwargs)


@torch.no_grad()
def _obstacle(proxy: Any, input_ids: Tensor, callers: dict[nn.Module, set[str]]) -> str | None:
    attention_mask = torch.ones_like(input_ids)
    attention_mask[-1, 2:4] = 0
    run = partial(proxy, input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
    _set_implementation(proxy, _PROBE_NAME, _attend_and_record)
    if proxy.config._attn_implementation == _PROBE_NAME:
        run()
    if not callers:
        return "it does not use transformers' attention interface"
    # An argument can matter only in sequences longer than the probe's, as sparse indices do.
    if unknown := set().union(*callers.values()):
        return f"it passes {', '.join(sorted(unknown))}, which the op does not have"
    is_same = _matches_eager(proxy, run, list(callers))
    proxy.set_attn_implementation(_PROBE_NAME)
    return None if is_same else "it does not compute the attention op"


def _matches_eager(proxy: Any, run: Callable[[], Any], attention_modules: list[nn.Module]) -> bool:
    """Run with the op, and then with eager attention.

    The second run goes on from each layer's output in the first. So each layer is compared on equal inputs, and depth
    cannot amplify rounding.
    """
    op_outputs: list[Any] = []
    agreements: list[bool] = []

    def record_or_compare(module: nn.Module, args: Any, output: Any) -> Any:
        if proxy.config._attn_implementation == _PROBE_NAME:
            op_outputs.append(output)
            return None
        op_output = op_outputs.pop(0)
        got, wanted = (y[0] if isinstance(y, tuple) else y for y in (op_output, output))
        agreements.append(is_close(got, wanted, 1e-4))
        return op_output

    handles = [module.register_forward_hook(record_or_compare) for module in attention_modules]
    try:
        op_logits = run().logits
        proxy.set_attn_implementation("eager")
        eager_logits = run().logits
    finally:
        for handle in handles:
            handle.remove()
    return is_close(op_logits, eager_logits, 1e-5) and all(agreements) and not op_outputs
