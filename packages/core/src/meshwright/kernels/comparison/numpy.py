"""Runs a sample in NumPy, which has no gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

to_numpy = np.asarray


@contextmanager
def placing(device: str) -> Iterator[Callable[..., Any]]:
    yield np.array


def with_gradients(call: Callable[..., tuple[Any, ...]], inputs: list[Any]) -> Callable[[], Any]:
    return partial(call, *inputs)


def wait(results: Any) -> None:
    """NumPy has finished when it returns."""


def hardware(device: str) -> None:
    """Its kernels are not timed."""


def traced(call: Callable[..., Any], *inputs: Any) -> list[tuple[str, Any]]:
    return []
