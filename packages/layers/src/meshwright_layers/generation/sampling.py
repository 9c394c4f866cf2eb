"""Sampling and greedy decoding. Tokens are drawn in NumPy, so that a seed gives the same text in both frameworks."""

from collections.abc import Sequence

import numpy as np

from meshwright import MeshwrightError
from meshwright.arrays import Array, framework_of, namespace
from meshwright.modules import backend
from meshwright_layers.options import GenerateOptions


def next_tokens(logits: Array, options: GenerateOptions, randoms: Sequence[np.random.Generator | None]) -> list[int]:
    """A token for each sequence of a framework's logits. One that has no generator has ended, and gets 0."""
    xp = namespace(logits)
    to_numpy = backend(framework_of(logits)).to_numpy
    if options.is_greedy and xp.device_kind(logits) != "cpu":  # The logits of many sequences take long to copy.
        best = to_numpy(xp.fused(_argmax)(None, logits))
    else:
        logits = to_numpy(logits)
        best = _argmax(None, logits)
    if any(token < 0 and random for token, random in zip(best, randoms, strict=True)):
        raise MeshwrightError(
            'The logits are not finite. Check the model\'s weights, or try precision.name = "32-true".'
        )
    tokens = []
    for index, random in enumerate(randoms):
        if random is None:
            tokens.append(0)
        elif options.is_greedy:
            tokens.append(int(best[index]))
        else:
            tokens.append(draw(logits[index], options, random))
    return tokens


def _argmax(options: None, logits: Array) -> Array:
    """Each sequence's likeliest token, or -1 if its logit is not finite. `xp.fused` passes the unused `options`."""
    xp = namespace(logits)
    return xp.where(xp.isfinite(xp.max(logits, axis=1)), xp.argmax(logits, axis=1), -1)


def draw(logits: Array, options: GenerateOptions, random: np.random.Generator) -> int:
    """Sample a token from one sequence's logits."""
    cumulative = weights(logits, options).cumsum()
    return int(cumulative.searchsorted(random.random() * cumulative[-1], side="right"))


def weights(logits: Array, options: GenerateOptions) -> Array:
    """Unnormalized probabilities: after the temperature first, then top-k, then top-p of what is left.

    >>> weights(np.log([5, 1, 3, 1]), GenerateOptions(top_p=0.6)).round(2).tolist()
    [1.0, 0.0, 0.6, 0.0]
    """
    shifted = logits.astype(np.float64) - logits.max()
    mass = np.exp(shifted / (options.temperature or 1.0))
    if options.top_k is not None and options.top_k < len(mass):
        kth_largest = np.partition(mass, -options.top_k)[-options.top_k]
        mass[mass < kth_largest] = 0
    if options.top_p is not None and options.top_p < 1:
        mass[mass < _top_p_threshold(mass, options.top_p)] = 0
    return mass


def _top_p_threshold(mass: Array, top_p: float) -> Array:
    """The least weight in the nucleus: the fewest tokens that together have `top_p` of the total."""
    total = mass.sum()
    # What is below this floor sums to less than is to be cut, so it need not be sorted.
    floor = (1 - top_p) * total / len(mass)
    descending = np.sort(mass[mass >= floor])[::-1]
    last = descending.cumsum().searchsorted(top_p * total)
    return descending[min(last, len(descending) - 1)]
