"""Scans a stack of layers whose windows differ, in a program whose size does not depend on its depth."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

#: Each layer's sliding window, or None for full attention.
Windows = tuple[int | None, ...]
#: A pattern of windows, and how often it repeats.
Span = tuple[Windows, int]
Layer = Callable[[int | None, Any, Any], Any]
_LONGEST_PATTERN = 8


def spans(windows: Windows) -> list[Span]:
    """Split the windows into repeated patterns, so that as few layers as possible are traced.

    >>> spans((4, None) * 3 + (4,)), spans((None,) * 5 + (4,) * 2)
    ([((4, None), 3), ((4,), 1)], [((None,), 5), ((4,), 2)])
    """
    runs: list[Span] = [((window,), len(list(run))) for window, run in itertools.groupby(windows)]
    candidates = [runs]
    for period in range(2, min(len(windows), _LONGEST_PATTERN) + 1):
        if windows[period:] == windows[:-period]:
            repeats, remainder = divmod(len(windows), period)
            periodic = [(windows[:period], repeats)]
            if remainder:
                periodic.append((windows[:remainder], 1))
            candidates.append(periodic)
    return min(candidates, key=_traced_layers)


def _traced_layers(candidate: list[Span]) -> int:
    return sum(len(pattern) for pattern, _ in candidate)


def scan_layers(layer: Layer, windows: Windows, carry: Any, stack: Any, *, unroll: bool) -> Any:
    """As `lax.scan` of `layer(window, carry, one layer of the stack)`."""
    outputs = []
    start = 0
    for pattern, repeats in spans(windows):
        stop = start + len(pattern) * repeats
        span = stack if stop - start == len(windows) else _take(stack, slice(start, stop))
        carry, output = _scan_pattern(layer, pattern, carry, span, unroll)
        outputs.append(output)
        start = stop
    return carry, jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *outputs)


def _scan_pattern(layer: Layer, pattern: Windows, carry: Any, stack: Any, unroll: bool) -> Any:
    if len(pattern) == 1:
        return jax.lax.scan(lambda carry, state: layer(pattern[0], carry, state), carry, stack, unroll=unroll)

    def one_period(carry: Any, period: Any) -> Any:
        outputs = []
        for i, window in enumerate(pattern):
            carry, output = layer(window, carry, _take(period, i))
            outputs.append(output)
        return carry, jax.tree.map(lambda *arrays: jnp.stack(arrays), *outputs)

    periods = jax.tree.map(lambda x: x.reshape(-1, len(pattern), *x.shape[1:]), stack)
    carry, output = jax.lax.scan(one_period, carry, periods, unroll=unroll)
    return carry, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), output)


def _take(stack: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda x: x[index], stack)
