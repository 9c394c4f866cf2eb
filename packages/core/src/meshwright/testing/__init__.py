"""The suites that Meshwright's own plugins pass, for anyone's.

Each `check_*` is a plain function that raises AssertionError with the rule that was broken, so any test runner serves.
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
    """Register a module or object with hooks in this process, as if an entry point called `name` pointed to it."""
    record = Plugin(name, name, "0")
    registry().add(record, lambda: plugin)
    try:
        yield
    finally:
        registry().remove(record)
