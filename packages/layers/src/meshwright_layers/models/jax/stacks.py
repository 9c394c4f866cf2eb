"""Scans a stack of layers whose windows differ, in a program whose size does not depend on its depth."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Windows = tuple[int | None, ...]
Layer = Callable[[int | None, Any, Any], Any]
_LONGEST_PATTERN = 8


def spans(windows: Windows) -> list[tuple[Windows, int]]:
    """Patterns of windows, and how often each repeats, with as few layers written out as can be.

    >>> spans((4, None) * 3 + (4,)), spans((None,) * 5 + (4,) * 2)
    ([((4, None), 3), ((4,), 1)], [((None,), 5), ((4,), 2)])
    """
    choices: list[list[tuple[Windows, int]]] = [[((w,), len(list(run))) for w, run in itertools.groupby(windows)]]
    for period in range(2, min(len(windows), _LONGEST_PATTERN) + 1):
        if windows[period:] == windows[:-period]:
            repeats, left = divmod(len(windows), period)
            choices.append([(windows[:period], repeats), *[(windows[:left], 1)] * bool(left)])
    return min(choices, key=lambda found: sum(len(pattern) for pattern, _ in found))


def scan_layers(layer: Layer, windows: Windows, carry: Any, stack: Any, *, unroll: bool) -> Any:
    """As `lax.scan` of `layer(window, carry, slice)`."""
    outputs = []
    start = 0
    for pattern, repeats in spans(windows):
        stop = start + len(pattern) * repeats
        own = stack if stop - start == len(windows) else jax.tree.map(lambda x, at=slice(start, stop): x[at], stack)
        carry, output = _scan_pattern(layer, pattern, carry, own, unroll)
        outputs.append(output)
        start = stop
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)


def _scan_pattern(layer: Layer, pattern: Windows, carry: Any, stack: Any, unroll: bool) -> Any:
    if len(pattern) == 1:
        return jax.lax.scan(lambda carry, own: layer(pattern[0], carry, own), carry, stack, unroll=unroll)

    def group(carry: Any, own: Any) -> Any:
        outputs = []
        for i, window in enumerate(pattern):
            carry, output = layer(window, carry, jax.tree.map(lambda x, i=i: x[i], own))
            outputs.append(output)
        return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)

    groups = jax.tree.map(lambda x: x.reshape(-1, len(pattern), *x.shape[1:]), stack)
    carry, output = jax.lax.scan(group, carry, groups, unroll=unroll)
    return carry, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), output)
