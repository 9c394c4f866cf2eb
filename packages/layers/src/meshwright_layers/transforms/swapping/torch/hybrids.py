"""The ops for what mixes tokens in a hybrid beside attention: the short convolution and the gated delta rule.

Both learn of a packed row's documents from `seq_idx`, transformers' own argument for that. As an argument of each
block it is there again when the block is recomputed, and is an input of a compiled one.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from meshwright import ops
from meshwright_layers.transforms.swapping.swap import Swap
from meshwright_layers.transforms.swapping.torch.masks import is_padding_mask_ours
from meshwright_layers.transforms.swapping.torch.stand_ins import StandIn, callers_of, replace_function, replaced_names

# What transformers' files call their functions.
_CONVOLUTION = "causal_conv1d_forward"
_DELTA_RULE = "torch_chunk_gated_delta_rule"
_MASK_FUNCTION = "create_recurrent_attention_mask"


def mask_swaps(model: nn.Module) -> list[Swap]:
    """transformers would wait for the device in every pass, to see whether the mask that we gave it has padding."""
    return [
        Swap(path, None, "skips a mask with no padding", partial(replace_function, module, _MASK_FUNCTION, _no_mask))
        for path, module in callers_of(model, _MASK_FUNCTION).items()
    ]


def keep_tokens_apart(proxy: nn.Module) -> None:
    """Where a proxy model uses the ops, make it pass each token on alone. Whatever still mixes tokens is no op's."""
    unmixed: dict[str, Any] = {_CONVOLUTION: _unmixed_convolution, _DELTA_RULE: _unmixed_delta_rule}
    for module in proxy.modules():
        for name in unmixed.keys() & replaced_names(module):
            replace_function(module, name, unmixed[name])


def _unmixed_convolution(kernel: None, conv1d: nn.Conv1d, hidden_states: Tensor, *rest: Any, **unused: Any) -> Any:
    return hidden_states


def _unmixed_delta_rule(kernel: None, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **unused: Any) -> Any:
    return value, None


def _no_mask(kernel: None, /, *args: Any, **kwargs: Any) -> Any:
    return None if is_padding_mask_ours() else NotImplemented


def _short_convolution(
    kernel: str | None,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    *,
    seq_idx: Tensor | None = None,
    dilation: int = 1,
    **unused: Any,
) -> Any:
    """transformers' layout has channels before tokens. With its cache, its own function keeps the last inputs there."""
    if cache is not None or dilation != 1:
        return NotImplemented
    is_silu = activation in ("silu", "swish")
    mixed = ops.short_convolution(
        hidden_states.transpose(1, 2),
        conv1d.weight.squeeze(1),
        conv1d.bias,
        segment_ids=seq_idx,
        activation="silu" if is_silu else None,
        implementation=kernel,
    )
    if activation is not None and not is_silu:
        mixed = ACT2FN[activation](mixed)
    return mixed.transpose(1, 2)


def _gated_delta_rule(
    kernel: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **unused: Any,
) -> Any:
    """The output, and the last state or None. A caller who names documents by `cu_seqlens` alone is transformers'."""
    if query.shape[1] == 0 or (cu_seqlens is not None and seq_idx is None):
        return NotImplemented
    result = ops.gated_delta_rule(
        query,
        key,
        value,
        g,
        beta,
        segment_ids=seq_idx,
        initial_state=initial_state,
        return_state=output_final_state,
        normalize=use_qk_l2norm_in_kernel,
        implementation=kernel,
    )
    return result if output_final_state else (result, None)


STAND_INS = [
    StandIn(_CONVOLUTION, "short_convolution", _short_convolution, tolerance=1e-5),
    # The reference keeps a state for each token, which in a large model's probes would take gigabytes.
    StandIn(_DELTA_RULE, "gated_delta_rule", _gated_delta_rule, "portable", tolerance=1e-4),
]
