"""Tells a kernel that a weight is one layer of a stack, so that it can read it there.

Inside a scan, XLA copies a layer's weight out of its stack before a matmul. In decoding, that copy takes as long as
the matmul does.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from meshwright.arrays import Array

__all__ = ["Layer", "layer_of", "layers_of_stacks"]


class Layer(NamedTuple):
    """A weight's place.

    Attributes:
        stack: The array that has all layers along its first axis.
        number: Which of them, as a scalar array.
    """

    stack: Array
    number: Array


_LAYERS: ContextVar[dict[int, Layer] | None] = ContextVar("layers", default=None)


@contextmanager
def layers_of_stacks(weights: Sequence[Array], stacks: Sequence[Array], number: Array) -> Iterator[None]:
    """A context in which `layer_of` knows these weights. No gradient may be taken through it.

    Args:
        weights: One layer's arrays.
        stacks: The stack that each is a layer of.
        number: That layer's index.
    """
    token = _LAYERS.set({id(weight): Layer(stack, number) for weight, stack in zip(weights, stacks, strict=True)})
    try:
        yield
    finally:
        _LAYERS.reset(token)


def layer_of(weight: Array) -> Layer | None:
    """The place of a weight, if it is known.

    Args:
        weight: The very array that `layers_of_stacks` was given.
    """
    return (_LAYERS.get() or {}).get(id(weight))
