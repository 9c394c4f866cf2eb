"""Transformer layers, written once over `meshwright.ops`.

Each class here becomes a module when `meshwright_layers.torch` or `.jax` mixes it with that framework's `Part`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.runtime.seeds import generator
from meshwright_layers.initializers import Initializer

#: A seed, `Streams`, in JAX also `nnx.Rngs`, and in PyTorch also None, for torch's own generator.
Rngs: TypeAlias = Any


class Seeds(Protocol):
    """A source of seeds, in named streams."""

    def next_seed(self, stream: str) -> Array:
        """The stream's next seed, as two uint32."""


class Streams:
    """Named random streams, whose seeds are the same in both frameworks. Give one to all the layers of a model.

    Parameters draw from "params", and dropout from the layer's `dropout_stream`.

    Args:
        seed: A stream that has no seed of its own takes one from this and its name.
        **named: The seeds of single streams, as in `dropout=1`.

    >>> Streams(0, dropout=1).next_seed("params").tolist() == Streams(0).next_seed("params").tolist()
    True
    """

    def __init__(self, seed: int = 0, **named: int) -> None:
        self._seed = seed
        self._named = named
        self._counts = Counter[str]()

    def next_seed(self, stream: str) -> Array:
        """The stream's next seed, as two uint32.

        Args:
            stream: The stream's name, such as "params".
        """
        self._counts[stream] += 1
        random = generator(self._named.get(stream, self._seed), f"{stream} {self._counts[stream]}")
        return random.integers(2**32, size=2, dtype=np.uint32)


class Part:
    """The base of every layer. Each framework's subclass supplies parameters, casts and random streams."""

    def layer_class(self, name: str) -> Any:
        """The framework's layer of that name, such as "Dense"."""
        raise NotImplementedError

    def seeds(self, rngs: Rngs) -> Seeds:
        if isinstance(rngs, int):
            return Streams(rngs)
        if not hasattr(rngs, "next_seed"):
            raise UsageError(f"{type(self).__name__} needs rngs: a seed, or Streams. It was given {rngs!r}.")
        seeds: Seeds = rngs
        return seeds

    def parameter(self, initializer: Initializer, shape: tuple[int, ...], seeds: Seeds) -> Any:
        """A new parameter, in f32."""
        raise NotImplementedError

    def value(self, parameter: Any) -> Array | None:
        """A parameter's array. None stays None."""
        raise NotImplementedError

    def cast_for_matmul(self, x: Array) -> Array:
        """Cast to the dtype that the precision gives a matmul's input."""
        raise NotImplementedError

    def project(self, layer: Any, *inputs: Array) -> Array:
        """The layer's output, marked for gradient checkpointing as a matmul with a weight."""
        return layer(*inputs)

    def project_all(self, layers: Sequence[Any], x: Array) -> list[Array]:
        """`project` for layers that share their input, as fused projections where possible."""
        raise NotImplementedError

    def as_residual(self, x: Array) -> Array:
        """`x`, sharded as the residual stream is."""
        return x

    def check_sizes(self, **sizes: int | Sequence[int] | None) -> None:
        for name, size in sizes.items():
            if size is None:
                continue
            numbers = size if isinstance(size, Sequence) else [size]
            if not numbers or not all(isinstance(n, int | np.integer) and n > 0 for n in numbers):
                raise UsageError(f"{type(self).__name__}'s {name} must be positive and whole, not {size!r}.")

    def check_input(self, x: Array, features: int, axes: int | None = None) -> None:
        if x.ndim < 1 or x.shape[-1] != features or axes not in (None, x.ndim):
            expected = f"(batch, length, {features})" if axes else f"(..., {features})"
            raise UsageError(f"This {type(self).__name__} takes {expected}, and was given {tuple(x.shape)}.")


def draw_values(initializer: Initializer, shape: tuple[int, ...], seed: Array) -> Array:
    """A parameter's initial values, as a NumPy array of f32."""
    random = np.random.default_rng(np.asarray(seed))
    values = np.asarray(initializer(random, shape), np.float32)
    if values.shape != shape:
        raise UsageError(f"An initializer was asked for the shape {shape}, and gave {values.shape}.")
    return values
