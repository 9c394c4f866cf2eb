"""A mixture of experts: the protocol that sharding relies on, and its arithmetic."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from meshwright.arrays import Array, namespace, widen
from meshwright.modules.keys import Key

__all__ = ["GROUPED_KERNEL", "ExpertLayer", "balance_loss", "mix", "routing_totals"]

#: Of a stack of experts' weights, and of what wraps it: the kernel that the plan names for `ops.grouped_matmul`.
GROUPED_KERNEL = Key[str]("grouped_kernel")


@runtime_checkable
class ExpertLayer(Protocol):
    """A module called as `(x, chosen, weights)`: (..., embed), and twice (..., experts per token).

    Its weights are those of linear layers whose layouts are `grouped`. It computes with as many
    experts as those hold, and a choice outside their range adds nothing.
    """

    def expert_layers(self) -> tuple[str, str, str]:
        """The names of the gate, up and down layers."""
        ...


def mix(x: Array, chosen: Array, weights: Array, count: int, experts: Callable[[Array, Array], Array]) -> Array:
    """The weighted sum of each token's experts, none dropped. `experts(rows, sizes)` gets rows sorted by expert."""
    xp = namespace(x)
    width = x.shape[-1]
    each = chosen.shape[-1]
    flat = xp.reshape(chosen, (-1,))
    flat = xp.where((flat >= 0) & (flat < count), flat, count)
    order = xp.argsort(flat, stable=True)
    sizes = xp.sum(flat[:, None] == xp.arange(count, device=xp.device_of(x)), axis=0, dtype=xp.int32)
    outputs = experts(xp.reshape(x, (-1, width))[order // each], sizes)[xp.argsort(order)]
    weighted = xp.reshape(outputs, (*chosen.shape, width)) * widen(weights)[..., None]
    return xp.astype(xp.sum(weighted, axis=-2), outputs.dtype)


def routing_totals(probabilities: Array, chosen: Array, counted: Array) -> Array:
    """Over the counted tokens, (2, experts): how often each expert is chosen, and its summed probability."""
    xp = namespace(probabilities)
    experts = probabilities.shape[-1]
    hits = xp.sum(chosen[..., None] == xp.arange(experts, device=xp.device_of(chosen)), axis=-2)
    both = xp.stack([xp.astype(hits, probabilities.dtype), probabilities], axis=-2)
    return xp.sum(xp.where(counted[..., None, None], both, 0), axis=tuple(range(counted.ndim)))


def balance_loss(totals: Array) -> Array:
    """experts * Σ (choices per token * mean probability), from `routing_totals` summed over layers.

    See Fedus et al., 2021, arXiv:2101.03961. Layers are pooled as transformers pools them.
    """
    xp = namespace(totals)
    tokens = xp.stop_gradient(xp.sum(totals[1]))
    return totals.shape[1] * xp.sum(totals[0] * totals[1]) / xp.where(tokens > 0, tokens, 1) ** 2
