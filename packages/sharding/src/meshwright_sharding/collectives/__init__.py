"""The collectives in which ring attention and its like are written once, for both frameworks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from meshwright.arrays import Array


class Group(Protocol):
    """The devices along some mesh axes, as one of them sees the others. In JAX, `rank` is traced."""

    @property
    def size(self) -> int: ...
    @property
    def rank(self) -> Any: ...

    def send(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        """Start sending to `to(rank)`, a permutation. The result waits for what arrives. None stays None."""

    def all_to_all(self, x: Array, split: int, join: int) -> Array:
        """Split along one axis, exchange the parts, and join them along another. It has a gradient."""

    def all_gather(self, x: Array, axis: int) -> Array: ...

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any: ...

    def vjp(self, function: Callable[..., Any], *arrays: Array) -> tuple[Any, Callable[[Any], Any]]: ...

    def with_gradient(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        """`forward(arrays, extras)` gives the output, and what `backward(saved, extras, d_output)` needs."""
