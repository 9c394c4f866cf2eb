"""Conformance tests for plugins: the suites that Meshwright's own pass, for anyone's.

Each `check_*` is a plain function that raises AssertionError with the rule that was broken, so any test runner
serves.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from meshwright.kernels.comparison import assert_close
from meshwright.registry import Plugin, registry
from meshwright.testing.cases import KernelCase, kernel_cases
from meshwright.testing.executors import check_executor
from meshwright.testing.kernels import check_kernel, check_kernels
from meshwright.testing.quantizers import check_quantizer
from meshwright.testing.storages import check_storage
from meshwright.testing.strategies import check_strategy

__all__ = [
    "KernelCase",
    "assert_close",
    "check_executor",
    "check_kernel",
    "check_kernels",
    "check_quantizer",
    "check_storage",
    "check_strategy",
    "installed",
    "kernel_cases",
]


@contextmanager
def installed(plugin: object, name: str = "test") -> Iterator[None]:
    """A context in which a plugin is registered in this process, with no package. Workers do not see it.

    Args:
        plugin: A module or object with `MESHWRIGHT_API` and hooks.
        name: The name that its entry point would have.
    """
    record = Plugin(name, name, "0")
    registry().add(record, lambda: plugin)
    try:
        yield
    finally:
        registry().remove(record)
