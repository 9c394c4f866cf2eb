"""Sampling and greedy decoding, on the device that has the logits.

Only the noise comes from NumPy, so that a seed gives the same text in both frameworks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.arrays import Array, framework_of, namespace
from meshwright.modules import backend
from meshwright_layers.options import GenerateOptions

_BLOCK = 256
_LOGITS_IN_CPU_CACHE = 2**17
# In the place of -inf, whose product with its probability would be NaN.
_LEAST_LOGIT = -1e30


class Filters(NamedTuple):
    """The keys of [generate] that turn logits into probabilities. With a temperature of 0, decoding is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @staticmethod
    def of(options: GenerateOptions) -> "Filters":
        temperature = 0.0 if options.is_greedy else options.temperature or 1.0
        return Filters(temperature, options.top_k, options.top_p, options.min_p, options.repetition_penalty)


class Drawn(NamedTuple):
    """A row's next token, or -1 if its logits are not finite. The other two are as in `Delta`."""

    token: int
    log_prob: float | None = None
    entropy: float | None = None


def next_tokens(
    logits: Array,
    places: list[int],
    randoms: Sequence[np.random.Generator | None],
    histories: Iterable[Array],
    options: GenerateOptions,
    *,
    log_probs: bool = False,
) -> list[Drawn]:
    """The next token of some of a step's rows.

    Args:
        logits: A framework's, (rows, vocab).
        places: The rows that are wanted.
        randoms: For each of those, its source of noise. None in greedy decoding.
        histories: And its tokens so far.
        options: How to sample.
        log_probs: Whether to give each token's log-probability and entropy too.
    """
    if not places:
        return []
    noises = [np.ones(1, np.float32) if random is None else noise_for(random, logits.shape[1]) for random in randoms]
    noise = np.ones((len(logits), len(noises[0])), np.float32)
    noise[places] = noises
    is_seen = None
    if options.repetition_penalty is not None:
        is_seen = np.zeros(logits.shape, bool)
        for place, history in zip(places, histories, strict=True):
            is_seen[place, history] = True

    draw = _choose_and_measure if log_probs else _choose_only
    filters = Filters.of(options)
    to_numpy = backend(framework_of(logits)).to_numpy
    xp = namespace(logits)
    if xp.device_kind(logits) != "cpu":
        columns = [to_numpy(column)[places] for column in xp.fused(draw)(filters, logits, noise, is_seen)]
    else:  # NumPy shares that memory, and sorts it many times as fast as either framework.
        logits = to_numpy(logits)
        chunk_size = max(1, _LOGITS_IN_CPU_CACHE // logits.shape[1])
        chunks = [places[start : start + chunk_size] for start in range(0, len(places), chunk_size)]
        with np.errstate(invalid="ignore"):
            results = [
                draw(filters, logits[rows], noise[rows], None if is_seen is None else is_seen[rows]) for rows in chunks
            ]
        columns = list(map(np.concatenate, zip(*results, strict=True)))
    return list(map(Drawn, *(column.tolist() for column in columns)))


def _choose_only(filters: Filters, logits: Array, noise: Array, is_seen: Array | None) -> tuple[Array, ...]:
    return (choose(filters, logits, noise, is_seen),)


def _choose_and_measure(filters: Filters, logits: Array, noise: Array, is_seen: Array | None) -> tuple[Array, ...]:
    """The tokens, their log-probabilities and the rows' entropies. Of the filters, only the temperature counts."""
    xp = namespace(logits)
    shifted = _shifted(logits, filters.temperature or 1.0)
    shifted = xp.maximum(shifted, xp.full_like(shifted[:, :1], _LEAST_LOGIT))
    mass = xp.exp(shifted)
    total = xp.sum(mass, axis=1)
    if filters.temperature and filters == Filters(filters.temperature):  # That mass is the one to draw from.
        tokens = xp.where(xp.isfinite(total), _draw(mass, noise), -1)
    else:
        tokens = choose(filters, logits, noise, is_seen)
    log_total = xp.log(total)
    return tokens, _take(shifted, tokens) - log_total, log_total - xp.sum(mass * shifted, axis=1) / total


def choose(filters: Filters, logits: Array, noise: Array, is_seen: Array | None = None) -> Array:
    """Each row's token, for its row of `noise_for`."""
    xp = namespace(logits)
    if is_seen is not None:
        penalized = xp.where(logits > 0, logits / filters.repetition_penalty, logits * filters.repetition_penalty)
        logits = xp.where(xp.asarray(is_seen, device=xp.device_of(logits)), penalized, logits)
    tokens = _draw(weights(logits, filters), noise) if filters.temperature else xp.argmax(logits, axis=1)
    return xp.where(xp.isfinite(xp.max(logits, axis=1)), tokens, -1)


def noise_for(random: np.random.Generator, vocab: int) -> Array:
    """What one token's draw takes: an exponential variate for each block of tokens, and for each place in a block."""
    return random.standard_exponential(-(-vocab // _BLOCK) + _BLOCK).astype(np.float32)


def _draw(mass: Array, noise: Array) -> Array:
    """The Gumbel-max trick, first among blocks of tokens and then in one, so that it needs little noise.

    Rounding then changes a token only where two nearly tie. In a cumulative distribution it would shift every later
    token by as much as a rare one's probability, and other devices would soon give other answers.
    """
    xp = namespace(mass)
    noise = xp.asarray(noise, device=xp.device_of(mass))
    if padding := -mass.shape[1] % _BLOCK:
        mass = xp.concat([mass, xp.zeros((len(mass), padding), dtype=mass.dtype, device=xp.device_of(mass))], axis=1)
    blocks = xp.reshape(mass, (len(mass), -1, _BLOCK))
    block = xp.argmax(xp.sum(blocks, axis=2) / noise[:, :-_BLOCK], axis=1)
    return block * _BLOCK + xp.argmax(_take(blocks, block) / noise[:, -_BLOCK:], axis=1)


def _take(x: Array, indices: Array) -> Array:
    """One entry of each row."""
    xp = namespace(x)
    return x[xp.arange(len(x), device=xp.device_of(x)), indices]


def _shifted(logits: Array, temperature: float) -> Array:
    """After the temperature, with the largest at 0."""
    shifted = logits - namespace(logits).max(logits, axis=1, keepdims=True)
    return shifted if temperature == 1 else shifted / temperature


def weights(logits: Array, filters: Filters) -> Array:
    """Unnormalized probabilities: after the temperature first, and then top-k, top-p and min-p, each of what is left.

    >>> weights(np.log([[5, 1, 3, 1]]), Filters(top_p=0.6)).round(2).tolist()
    [[1.0, 0.0, 0.6, 0.0]]
    """
    xp = namespace(logits)
    mass = xp.exp(_shifted(logits, filters.temperature))
    if filters.top_k is not None or filters.top_p is not None:
        kept = xp.flip(xp.sort(mass, axis=1, stable=False), axis=1)[:, : filters.top_k]
        if filters.top_p is not None and filters.top_p < 1:
            cumulative = xp.cumulative_sum(kept, axis=1)
            kept = xp.where(cumulative - kept < filters.top_p * cumulative[:, -1:], kept, 1.0)
        mass = xp.where(mass >= xp.min(kept, axis=1, keepdims=True), mass, 0.0)
    if filters.min_p is not None:
        mass = xp.where(mass >= filters.min_p, mass, 0.0)
    return mass
