"""A stack of layers' weights that stays on the host, from where a program fetches one layer at a time."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback

from meshwright.errors import UsageError
from meshwright.files.host_arrays import Host, HostArray, prefetch, release_pages

__all__ = ["Offloaded", "is_offloaded", "with_fetched"]


@jax.tree_util.register_static
class Offloaded:
    """The value of an offloaded parameter. It is a pytree with no leaves, so no program is passed its array.

    Args:
        host: Where it is kept.
        shape: Its shape, whose first axis is the layers'.
        dtype: Its dtype.
        trains: Whether a backward pass adds to its `gradient`.

    Attributes:
        array: Its values, which are changed in place.
        gradient: None if it is frozen.
    """

    def __init__(self, host: Host, shape: tuple[int, ...], dtype: Any, *, trains: bool) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self.dtype = np.dtype(dtype)
        self.array: HostArray = host.zeros(shape, dtype)
        self.gradient: HostArray | None = host.zeros(shape, dtype) if trains else None
        self._has_gradient = np.zeros(len(self.array), bool)
        self._has_optimizer = False

    def clear_gradient(self) -> None:
        """The next backward pass overwrites the gradient, which saves writing zeros and reading them.

        Only who will apply the gradient may call this. Until then, a backward pass is refused.
        """
        self._has_optimizer = True
        self._has_gradient[:] = False

    def gradient_at(self, layer: int) -> Any:
        """One layer's gradient since `clear_gradient`, in NumPy.

        Args:
            layer: Its index in the stack.
        """
        assert self.gradient is not None
        if not self._has_gradient[layer]:
            self.gradient[layer] = 0
        return self.gradient[layer]

    def _add_gradient(self, layer: int, value: Any) -> None:
        assert self.gradient is not None
        if self._has_gradient[layer]:
            self.gradient[layer] += value
        else:
            self.gradient[layer] = value
        self._has_gradient[layer] = True


def is_offloaded(value: Any) -> bool:
    """Whether a parameter's value is an `Offloaded`.

    Args:
        value: Anything.
    """
    return isinstance(value, Offloaded)


def with_fetched(x: Array, weights: Any, layer: Array) -> tuple[Array, Any]:
    """A layer's input, and its weights with an array in the place of each `Offloaded`.

    Call it under `jax.checkpoint`, so that the backward pass fetches them again. That pass adds their gradients on the
    host, as it differentiates `x`.

    Args:
        x: The layer's input.
        weights: A tree of the layer's weights.
        layer: Its index in the stack, which may be traced.
    """
    leaves, structure = jax.tree.flatten(weights, is_leaf=is_offloaded)
    x, arrays = _fetch(tuple(filter(is_offloaded, leaves)), x, layer)
    fetched = iter(arrays)
    return x, jax.tree.unflatten(structure, [next(fetched) if is_offloaded(leaf) else leaf for leaf in leaves])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fetch(stacks: tuple[Offloaded, ...], x: Array, layer: Array) -> Any:
    shapes = [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype) for stack in stacks]
    return x, jax.pure_callback(partial(_read, stacks), shapes, layer)


def _fetch_forward(stacks: tuple[Offloaded, ...], x: Array, layer: Array) -> Any:
    return _fetch(stacks, x, layer), layer


def _fetch_backward(stacks: tuple[Offloaded, ...], layer: Array, cotangents: Any) -> Any:
    grad_x, gradients = cotangents
    trained = {place: gradients[place] for place, stack in enumerate(stacks) if stack.gradient is not None}
    if not all(stacks[place]._has_optimizer for place in trained):
        raise UsageError("In JAX, only `meshwright train` can update offloaded weights. Add [lora], or do not offload.")
    if trained:
        io_callback(partial(_write, stacks), None, layer, trained)
    return grad_x, None


_fetch.defvjp(_fetch_forward, _fetch_backward)


def _read(stacks: tuple[Offloaded, ...], layer: Any) -> list[Any]:
    """The pass goes on to one neighbour. The other has just been read, and so costs no more than a look."""
    index = int(np.asarray(layer))
    release_pages()
    neighbours = [other for other in (index + 1, index - 1) if 0 <= other < stacks[0].shape[0]]
    prefetch(stack.array[other] for other in neighbours for stack in stacks)
    return [stack.array[index] for stack in stacks]


def _write(stacks: tuple[Offloaded, ...], layer: Any, gradients: dict[int, Any]) -> None:
    for place, gradient in gradients.items():
        stacks[place]._add_gradient(int(np.asarray(layer)), np.asarray(gradient))
        release_pages()
