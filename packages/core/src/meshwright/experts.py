"""Mixture of experts (MoE): the protocol that expert parallelism relies on, token dispatch, and the balance loss."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from meshwright.arrays import Array, namespace, widen
from meshwright.modules.keys import Key

__all__ = ["GROUPED_KERNEL", "ExpertLayer", "add_group_bias", "balance_loss", "mix_experts", "routing_totals"]

#: The kernel that the plan names for `ops.grouped_matmul`. It is set on a stack of experts' weights, and on what
#: wraps it.
GROUPED_KERNEL = Key[str]("grouped_kernel")


@runtime_checkable
class ExpertLayer(Protocol):
    """Protocol of a module that holds the experts of one MoE layer.

    It is called as `(x, chosen, weights)`, where `x` is (..., embed) and the others are (..., experts per token). Its
    weights are those of linear layers whose layouts are `grouped`. It computes with as many experts as those hold,
    and a choice outside their range adds nothing.
    """

    def expert_layers(self) -> tuple[str, ...]:
        """The names of the gate, up and down layers, or of one fused layer for the first two, and the down layer."""
        ...


def mix_experts(x: Array, chosen: Array, weights: Array, count: int, experts: Callable[[Array, Array], Array]) -> Array:
    """Dispatch each token to its experts, and combine their outputs in a weighted sum. No token is dropped.

    Args:
        x: The tokens' states, (..., embed).
        chosen: The experts' indices, (..., experts per token). One outside [0, count) adds nothing.
        weights: The router's weights, in the shape of `chosen`.
        count: The number of experts.
        experts: Called as `experts(rows, sizes)`, with the rows sorted by expert, as `ops.grouped_matmul` takes them.
    """
    xp = namespace(x)
    width = x.shape[-1]
    top_k = chosen.shape[-1]
    expert_ids = xp.reshape(chosen, (-1,))
    expert_ids = xp.where((expert_ids >= 0) & (expert_ids < count), expert_ids, count)
    order = xp.argsort(expert_ids, stable=True)
    sizes = xp.sum(expert_ids[:, None] == xp.arange(count, device=xp.device_of(x)), axis=0, dtype=xp.int32)
    outputs = experts(xp.reshape(x, (-1, width))[order // top_k], sizes)
    outputs = outputs[xp.argsort(order)]
    weighted = xp.reshape(outputs, (*chosen.shape, width)) * widen(weights)[..., None]
    return xp.astype(xp.sum(weighted, axis=-2), outputs.dtype)


def add_group_bias(y: Array, bias: Array | None, sizes: Array) -> Array:
    """Add each expert's bias to its rows of a grouped matmul's result. Rows after the last group get none.

    Args:
        y: The result of `ops.grouped_matmul`, (rows, out).
        bias: (experts, out), or None.
        sizes: The number of rows of each expert.
    """
    if bias is None:
        return y
    xp = namespace(y)
    rows = xp.arange(y.shape[0], device=xp.device_of(y))[:, None]
    ends = xp.cumulative_sum(sizes)
    in_group = (rows >= ends - sizes) & (rows < ends)
    # The gradient of a lookup would be a scatter, which adds in another order in each run on a GPU.
    with xp.exact(y):
        return y + xp.astype(in_group, y.dtype) @ xp.astype(bias, y.dtype)


def routing_totals(probabilities: Array, chosen: Array, counted: Array) -> Array:
    """Router statistics for the balance loss: how often each expert is chosen, and its summed probability.

    Args:
        probabilities: The router's, (..., experts).
        chosen: The experts' indices, (..., experts per token).
        counted: Booleans of shape (...), which mark the tokens that count.

    Returns:
        The counts and the sums, as (2, experts).
    """
    xp = namespace(probabilities)
    experts = probabilities.shape[-1]
    hits = xp.sum(chosen[..., None] == xp.arange(experts, device=xp.device_of(chosen)), axis=-2)
    per_token = xp.stack([xp.astype(hits, probabilities.dtype), probabilities], axis=-2)
    return xp.sum(xp.where(counted[..., None, None], per_token, 0), axis=tuple(range(counted.ndim)))


def balance_loss(totals: Array) -> Array:
    """The auxiliary load-balancing loss: experts * Σ (choices per token * mean probability).

    See Fedus et al., 2021, arXiv:2101.03961. The layers' tokens count together, as in transformers.

    Args:
        totals: The results of `routing_totals`, summed over layers.
    """
    xp = namespace(totals)
    tokens = xp.stop_gradient(xp.sum(totals[1]))
    return totals.shape[1] * xp.sum(totals[0] * totals[1]) / xp.where(tokens > 0, tokens, 1) ** 2
