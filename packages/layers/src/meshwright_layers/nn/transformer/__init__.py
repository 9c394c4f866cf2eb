"""The transformer's parts, written once over `meshwright.ops`.

Each class here becomes a module when `meshwright_layers.torch` or `.jax` joins it with that framework's `Part`.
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
    def next_seed(self, stream: str) -> Array:
        """Two uint32."""


class Streams:
    """Named streams of seeds, the same in both frameworks. Give one to all the layers of a model.

    Parameters draw from "params", and dropout from the layer's `dropout_stream`. A stream that has no seed of
    its own takes one from `seed` and its name.
    """

    def __init__(self, seed: int = 0, **named: int) -> None:
        self._seed = seed
        self._named = named
        self._counts = Counter[str]()

    def next_seed(self, stream: str) -> Array:
        """The stream's next seed, as two uint32."""
        self._counts[stream] += 1
        own = generator(self._named.get(stream, self._seed), f"{stream} {self._counts[stream]}")
        return own.integers(2**32, size=2, dtype=np.uint32)


class Part:
    """What a framework gives the layers."""

    def kind(self, name: str) -> Any:
        """The framework's class of that name."""
        raise NotImplementedError

    def seeds(self, rngs: Rngs) -> Seeds:
        if isinstance(rngs, int):
            return Streams(rngs)
        if not hasattr(rngs, "next_seed"):
            raise UsageError(f"{type(self).__name__} needs rngs: a seed, or Streams. It was given {rngs!r}.")
        seeds: Seeds = rngs
        return seeds

    def parameter(self, initializer: Initializer, shape: tuple[int, ...], seeds: Seeds) -> Any:
        raise NotImplementedError

    def value(self, parameter: Any) -> Array | None:
        raise NotImplementedError

    def for_product(self, x: Array) -> Array:
        """In the dtype that the precision gives a product's input."""
        raise NotImplementedError

    def project(self, layer: Any, *inputs: Array) -> Array:
        """The layer's output, known to recomputation as a weight's product."""
        return layer(*inputs)

    def project_all(self, layers: Sequence[Any], x: Array) -> list[Array]:
        """The same for layers that share their input, and if they can, one product."""
        raise NotImplementedError

    def as_stream(self, x: Array) -> Array:
        """`x`, laid out as the residual stream is."""
        return x

    def check_sizes(self, **sizes: int | Sequence[int] | None) -> None:
        for name, size in sizes.items():
            each = size if isinstance(size, Sequence) else [1 if size is None else size]
            if not each or not all(isinstance(n, int | np.integer) and n > 0 for n in each):
                raise UsageError(f"{type(self).__name__}'s {name} must be positive and whole, not {size!r}.")

    def check_input(self, x: Array, features: int, axes: int | None = None) -> None:
        if x.ndim < 1 or x.shape[-1] != features or axes not in (None, x.ndim):
            wanted = f"({'batch, length' if axes else '...'}, {features})"
            raise UsageError(f"This {type(self).__name__} takes {wanted}, and was given {tuple(x.shape)}.")


def drawn(initializer: Initializer, shape: tuple[int, ...], seed: Array) -> Array:
    values = np.asarray(initializer(np.random.default_rng(np.asarray(seed)), shape), np.float32)
    if values.shape != shape:
        raise UsageError(f"An initializer was asked for the shape {shape}, and gave {values.shape}.")
    return values
