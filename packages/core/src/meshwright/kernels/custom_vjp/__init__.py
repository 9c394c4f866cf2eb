"""Custom gradients: a kernel's forward and backward passes are written once, and each framework adds autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, framework_of

__all__ = ["CustomVJP", "save_results_and_inputs"]

#: Every instance that has been made, for `torch.define_ops`.
ALL: list["CustomVJP"] = []


def _save_inputs(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return tuple(arrays)


def save_results_and_inputs(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """A `CustomVJP.keep` that saves the results and then the inputs for the backward pass.

    Args:
        wanted: For each input, whether it needs a gradient.
        results: What the forward pass returned.
        arrays: The inputs.
    """
    return (*results, *arrays)


@dataclass(frozen=True, eq=False)
class CustomVJP:
    """A kernel with its own backward pass, which serves as a `torch.autograd.Function` and as a `jax.custom_vjp`.

    Below, `wanted` says for each input array whether it needs a gradient.

    Attributes:
        name: Unique among all. It names the custom op in PyTorch, and the results for JAX's checkpoint policies.
        options: The class of the options: a named tuple of booleans, numbers and texts.
        forward: `forward(options, *arrays)` returns a list of results.
        backward: `backward(options, wanted, *grad_outputs, *saved)` returns the gradient of each array that is
            wanted, in a list that may stop after the last that can have one. With None, the results have no gradient.
        keep: `keep(wanted, results, arrays)` returns the arrays to save for the backward pass. By default, the
            inputs.
        for_gradients: If gradients are wanted, both passes get the options that `for_gradients(options, wanted)`
            returns.
        num_outputs: How many of the results the caller gets, by default all. The others are only there to be saved, and
            have no `grad_output`.
    """

    name: str
    options: Any
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]] | None = None
    keep: Callable[..., tuple[Array, ...]] = _save_inputs
    for_gradients: Callable[[Any, tuple[bool, ...]], Any] = lambda options, wanted: options
    num_outputs: int | None = None

    def __post_init__(self) -> None:
        ALL.append(self)

    def __call__(self, options: Any, *arrays: Array) -> Any:
        """Run the forward pass, under the autograd of the arrays' framework.

        Args:
            options: An instance of the class `options`.
            *arrays: The inputs, in torch or JAX. Any but the first may be None.
        """
        # Import statements, because torch.compile cannot trace importlib.
        if framework_of(arrays[0]) == "torch":
            import meshwright.kernels.custom_vjp.torch as for_torch

            return for_torch.apply(self, options, arrays)
        import meshwright.kernels.custom_vjp.jax as for_jax

        return for_jax.apply(self, options, arrays)

    def gradients(self, options: Any, wanted: tuple[bool, ...], *arrays: Array) -> list[Array]:
        """Run the backward pass, and return only the gradients that are wanted.

        Args:
            options: As `for_gradients` returned them.
            wanted: For each input, whether it needs a gradient.
            *arrays: The results' gradients, and then the saved arrays.
        """
        assert self.backward is not None
        gradients = self.backward(options, wanted, *arrays)
        return [gradient for gradient, needed in zip(gradients, wanted, strict=False) if needed]
