"""The collectives against which ring attention and all-to-all attention are written once, for both frameworks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from meshwright.arrays import Array


class Group(Protocol):
    """The devices along some mesh axes, as one of them sees the others."""

    @property
    def size(self) -> int:
        """The number of devices."""

    @property
    def rank(self) -> Any:
        """This device's index among them. In JAX it is traced."""

    def permute(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        """Start sending the arrays to the device `to(rank)`, where `to` is a permutation. None stays None.

        Returns:
            A function that waits for the arrays that arrive.
        """

    def all_to_all(self, x: Array, split_axis: int, concat_axis: int) -> Array:
        """Split along one axis, exchange the parts, and concatenate them along another. It is differentiable."""

    def all_gather(self, x: Array, axis: int) -> Array:
        """All devices' arrays, concatenated along the axis."""

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        """As `jax.lax.fori_loop`."""

    def vjp(self, function: Callable[..., Any], *arrays: Array) -> tuple[Any, Callable[[Any], Any]]:
        """As `jax.vjp`."""

    def custom_vjp(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        """Call a function that has a backward pass of its own.

        Args:
            forward: `forward(arrays, extras)` returns the output, and the arrays to save for `backward`.
            backward: `backward(saved, extras, grad_output)` returns the gradients of `arrays`.
            arrays: The inputs that get gradients.
            extras: The inputs that get none.
        """
