"""A kernel's forward and backward passes, which are written once, and to which each framework adds autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, framework_of

__all__ = ["CustomVJP", "keep_both"]

ALL: list["CustomVJP"] = []


def keep_arrays(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return tuple(arrays)


def keep_both(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return (*results, *arrays)


@dataclass(frozen=True, eq=False)
class CustomVJP:
    """Its `options` are a named tuple of booleans, numbers and texts. Any array but the first may be None.

    `forward(options, *arrays)` gives a list of results. `backward(options, wanted, *cotangents, *kept)` gives the
    gradient of each array that is `wanted`, in a list that may stop after the last that can have one. What is kept
    for it is what `keep(wanted, results, arrays)` returns. With no `backward`, the results have no gradient.
    If gradients are wanted, both passes get the options that `for_gradients(options, wanted)` returns.
    Results after the first `shown` are only there to be kept, and have no cotangents.
    """

    name: str
    options: Any
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]] | None = None
    keep: Callable[..., tuple[Array, ...]] = keep_arrays
    for_gradients: Callable[[Any, tuple[bool, ...]], Any] = lambda options, wanted: options
    shown: int | None = None

    def __post_init__(self) -> None:
        ALL.append(self)

    def __call__(self, options: Any, *arrays: Array) -> Any:
        # Import statements, because torch.compile cannot trace importlib.
        if framework_of(arrays[0]) == "torch":
            import meshwright.kernels.custom_vjp.torch as for_torch

            return for_torch.apply(self, options, arrays)
        import meshwright.kernels.custom_vjp.jax as for_jax

        return for_jax.apply(self, options, arrays)

    def gradients(self, options: Any, wanted: tuple[bool, ...], *arrays: Array) -> list[Array]:
        """Only those that are wanted."""
        assert self.backward is not None
        return [x for x, needed in zip(self.backward(options, wanted, *arrays), wanted, strict=False) if needed]
