"""A group of devices, inside `shard_map`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from meshwright_sharding.specs import Axes


@dataclass(frozen=True)
class JaxGroup:
    axes: Axes
    size: int

    @property
    def rank(self) -> Any:
        return lax.axis_index(self.axes)

    def send(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        arrived: list[Any] = lax.ppermute(list(arrays), self.axes, [(rank, to(rank)) for rank in range(self.size)])
        return lambda: arrived

    def all_to_all(self, x: Any, split: int, join: int) -> Any:
        return lax.all_to_all(x, self.axes, split, join, tiled=True)

    def all_gather(self, x: Any, axis: int) -> Any:
        return lax.all_gather(x, self.axes, axis=axis, tiled=True)

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        return lax.fori_loop(start, stop, body, carry) if start < stop else carry

    def vjp(self, function: Callable[..., Any], *arrays: Any) -> tuple[Any, Callable[[Any], Any]]:
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back

    def with_gradient(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        def keeping(arrays: Any, extras: Any) -> Any:
            output, saved = forward(arrays, extras)
            return output, (saved, extras)

        function = jax.custom_vjp(lambda arrays, extras: forward(arrays, extras)[0])
        function.defvjp(keeping, lambda kept, d_output: (tuple(backward(*kept, d_output)), None))
        return function(tuple(arrays), extras)
