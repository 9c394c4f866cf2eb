"""Computes a function a few tokens at a time. The backward pass computes each chunk again, so none is kept."""

from collections.abc import Callable
from typing import Any

from meshwright.arrays import Array, framework_of


def _half_of(x: Array) -> Any:
    # Import statements, because torch.compile cannot trace importlib.
    if framework_of(x) == "torch":
        import meshwright_layers.nn.chunks.torch as for_torch

        return for_torch
    import meshwright_layers.nn.chunks.jax as for_jax

    return for_jax


def recomputed(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, of which only the arrays are kept."""
    return _half_of(arrays[0]).recomputed(function, *arrays)


def by_runs(function: Callable[..., Array], size: int, *arrays: Array | None) -> Array:
    """`function(start, *parts)` for runs of the arrays' second axis, joined along it."""
    return _half_of(arrays[0]).by_runs(function, size, *arrays)


def by_tokens(function: Callable[..., Array], size: int | None, module: Any, *arrays: Array) -> Array:
    """`function(module, *arrays)`, which treats each token alone, for at most `size` tokens of each row at a time."""
    if size is None or arrays[0].ndim < 2 or arrays[0].shape[-2] <= size:
        return function(module, *arrays)
    return _half_of(arrays[0]).by_tokens(function, size, module, *arrays)
