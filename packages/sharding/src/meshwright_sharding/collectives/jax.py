"""Collectives in JAX, for code that runs inside `shard_map`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from meshwright_sharding.specs import Axes


@dataclass(frozen=True)
class JaxGroup:
    """The `Group` of the devices along `axes`."""

    axes: Axes
    size: int

    @property
    def rank(self) -> Any:
        return lax.axis_index(self.axes)

    def permute(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        pairs = [(rank, to(rank)) for rank in range(self.size)]
        received: list[Any] = lax.ppermute(list(arrays), self.axes, pairs)
        return lambda: received

    def all_to_all(self, x: Any, split_axis: int, concat_axis: int) -> Any:
        return lax.all_to_all(x, self.axes, split_axis, concat_axis, tiled=True)

    def all_gather(self, x: Any, axis: int) -> Any:
        return lax.all_gather(x, self.axes, axis=axis, tiled=True)

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        return lax.fori_loop(start, stop, body, carry) if start < stop else carry

    def vjp(self, function: Callable[..., Any], *arrays: Any) -> tuple[Any, Callable[[Any], Any]]:
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back

    def custom_vjp(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        def forward_rule(arrays: Any, extras: Any) -> Any:
            output, saved = forward(arrays, extras)
            return output, (saved, extras)

        def backward_rule(residuals: Any, grad_output: Any) -> Any:
            saved, extras = residuals
            return tuple(backward(saved, extras, grad_output)), None

        function = jax.custom_vjp(lambda arrays, extras: forward(arrays, extras)[0])
        function.defvjp(forward_rule, backward_rule)
        return function(tuple(arrays), extras)
