"""Chooses tokens. They are drawn in NumPy, so that a seed gives the same text in both frameworks."""

from collections.abc import Sequence

import numpy as np

from meshwright import MeshwrightError
from meshwright.arrays import Array, framework_of, namespace
from meshwright.modules import backend
from meshwright_layers.options import GenerateOptions


def next_tokens(logits: Array, options: GenerateOptions, randoms: Sequence[np.random.Generator | None]) -> list[int]:
    """One for each row of a framework's logits. A row that has no generator has ended, and gets 0."""
    xp = namespace(logits)
    to_numpy = backend(framework_of(logits)).to_numpy
    if options.is_greedy and xp.device_kind(logits) != "cpu":  # The logits of many rows take long to copy.
        best = to_numpy(xp.fused(_best)(None, logits))
    else:
        logits = to_numpy(logits)
        best = _best(None, logits)
    if any(token < 0 and random for token, random in zip(best, randoms, strict=True)):
        raise MeshwrightError(
            'The logits are not finite. Check the model\'s weights, or try precision.name = "32-true".'
        )
    return [
        0 if random is None else int(best[row]) if options.is_greedy else draw(logits[row], options, random)
        for row, random in enumerate(randoms)
    ]


def _best(options: None, logits: Array) -> Array:
    """Each row's likeliest token, or -1 if its logit is not finite."""
    xp = namespace(logits)
    return xp.where(xp.isfinite(xp.max(logits, axis=1)), xp.argmax(logits, axis=1), -1)


def draw(logits: Array, options: GenerateOptions, random: np.random.Generator) -> int:
    sums = weights(logits, options).cumsum()
    return int(sums.searchsorted(random.random() * sums[-1], side="right"))


def weights(logits: Array, options: GenerateOptions) -> Array:
    """In proportion to the probabilities: the temperature first, then top-k, then top-p of what is left.

    >>> weights(np.log([5, 1, 3, 1]), GenerateOptions(top_p=0.6)).round(2).tolist()
    [1.0, 0.0, 0.6, 0.0]
    """
    found = np.exp((logits.astype(np.float64) - logits.max()) / (options.temperature or 1.0))
    if options.top_k is not None and options.top_k < len(found):
        found[found < np.partition(found, -options.top_k)[-options.top_k]] = 0
    if options.top_p is not None and options.top_p < 1:
        # What is below this floor sums to less than is to be cut, so it need not be sorted.
        ranked = np.sort(found[found >= (1 - options.top_p) * (total := found.sum()) / len(found)])[::-1]
        found[found < ranked[min(ranked.cumsum().searchsorted(options.top_p * total), len(ranked) - 1)]] = 0
    return found
