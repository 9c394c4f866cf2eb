"""Heads as plain arrays: a language model's, for a loss that makes its logits a chunk at a time, and a scorer's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright import namespace, ops
from meshwright.arrays import Array, widen

__all__ = ["Head", "Readout"]


@dataclass(frozen=True, eq=False)
class Head:
    """A dense head, whose logits are `softcap * tanh(scale * (x @ weight.T + bias) / softcap)`.

    Attributes:
        weight: (vocab, width), with the rows of `lora.train_tokens` in their places. Each PyTorch rank has it all.
            An adapter on the head adds columns here, and as many features after those of the hidden states.
        bias: (vocab,), or None.
        scale: Multiplies the logits.
        softcap: The soft cap on the logits, or None.
    """

    weight: Array
    bias: Array | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, x: Array) -> Array:
        """The logits, (..., vocab), in f32 or wider.

        Args:
            x: Final hidden states, (..., width). The matmul is in their dtype.
        """
        xp = namespace(x)
        with xp.exact(x):
            logits = widen(ops.matmul(x, self.weight))
        if self.bias is not None:
            logits = logits + xp.astype(self.bias, logits.dtype)
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap is not None:
            logits = self.softcap * xp.tanh(logits / self.softcap)
        return logits


Readout = Callable[[Array, Head], Any]
"""A model's `readout`: from the final hidden states and the head to an array, or a tuple or dict of arrays."""


def at_temperature(scale: float, softcap: float | None, temperature: float) -> tuple[float, float | None]:
    """The scale and the soft cap that give the same logits, divided by a temperature."""
    return scale / temperature, None if softcap is None else softcap / temperature


def token_scores(hidden: Array, weight: Array) -> Array:
    """Each token's scores. The matmul is in f32 or wider, since bf16 would round close rewards to one value."""
    hidden = widen(hidden)
    xp = namespace(hidden)
    with xp.exact(hidden):
        return hidden @ xp.astype(weight, hidden.dtype).T
