"""Computes a function a few tokens at a time. The backward pass computes each chunk again, so none is saved."""

from collections.abc import Callable
from typing import Any, Protocol

from meshwright.arrays import Array, framework_of

__all__ = ["by_slices", "checkpointed"]


class Backend(Protocol):
    """A framework's versions of this module's functions."""

    def checkpointed(self, function: Callable[..., Array], *arrays: Array) -> Array: ...
    def by_slices(self, function: Callable[..., Array], size: int, *arrays: Any) -> Array: ...
    def by_tokens(self, function: Callable[..., Array], size: int, module: Any, *arrays: Array) -> Array: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def checkpointed(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)` under gradient checkpointing: only the arrays are saved for the backward pass.

    Args:
        function: It is called again in the backward pass.
        *arrays: Its arguments.
    """
    return backend(framework_of(arrays[0])).checkpointed(function, *arrays)


def by_slices(function: Callable[..., Array], size: int, *arrays: Array | None) -> Array:
    """`function(start, *slices)` for contiguous slices of the arrays' second axis, concatenated along it.

    Args:
        function: Takes a slice's first index and each array's slice, and returns one array. It is checkpointed.
        size: The length of a slice. In JAX the last one is padded to it, with copies of its last token.
        *arrays: Each is (batch, length, ...). Any but the first may be None.
    """
    return backend(framework_of(arrays[0])).by_slices(function, size, *arrays)


def by_tokens(function: Callable[..., Array], size: int | None, module: Any, *arrays: Array) -> Array:
    """`function(module, *arrays)`, which treats each token alone, for at most `size` tokens of a sequence at a time."""
    if size is None or arrays[0].ndim < 2 or arrays[0].shape[-2] <= size:
        return function(module, *arrays)
    return backend(framework_of(arrays[0])).by_tokens(function, size, module, *arrays)
