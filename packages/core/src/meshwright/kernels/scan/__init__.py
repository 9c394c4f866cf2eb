"""A loop over the first axis of arrays, which in JAX is one `lax.scan` and so compiles once for any length."""

from collections.abc import Callable, Sequence

from meshwright.arrays import Array, framework_of, namespace

__all__ = ["scan"]

Step = Callable[..., tuple[Array, Sequence[Array]]]


def scan(step: Step, carry: Array, arrays: Sequence[Array], *, reverse: bool = False) -> tuple[Array, list[Array]]:
    """As `jax.lax.scan`, in any framework.

    Args:
        step: `step(carry, *slices)` returns the next carry and a list of results.
        carry: The first carry.
        arrays: The arrays to slice. Their first axis has one size, which is not 0.
        reverse: Go from the last slice to the first.

    Returns:
        The last carry, and each result stacked in the order of the slices.

    >>> import numpy as np
    >>> total, (sums,) = scan(lambda total, x: (total + x, [total + x]), np.int64(0), [np.arange(4)])
    >>> sums.tolist()
    [0, 1, 3, 6]
    """
    if framework_of(carry) == "jax":
        import meshwright.kernels.scan.jax as for_jax

        return for_jax.scan(step, carry, arrays, reverse)
    xp = namespace(carry)
    slices = list(zip(*[xp.unstack(x) for x in arrays], strict=True))
    order = -1 if reverse else 1
    steps = []
    for arguments in slices[::order]:
        carry, results = step(carry, *arguments)
        steps.append(results)
    if len(steps) == 1:  # Stacking would copy.
        return carry, [result[None] for result in steps[0]]
    return carry, [xp.stack(results) for results in zip(*steps[::order], strict=True)]
