"""Lazy exports for a plugin's `__init__.py`, which discovery imports and which must therefore import little."""

from collections.abc import Callable

import lazy_loader

from meshwright.installing import explain_import

__all__ = ["attach_stub"]


def attach_stub(package: str, file: str) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """`lazy_loader.attach_stub`, whose errors say how to install an extra that is missing.

    Args:
        package: The package's `__name__`.
        file: Its `__file__`. The `__init__.pyi` beside it imports the names to export.

    Returns:
        The package's `__getattr__`, `__dir__` and `__all__`.
    """
    load, list_names, names = lazy_loader.attach_stub(package, file)

    def load_or_explain(name: str) -> object:
        try:
            return load(name)
        except ModuleNotFoundError as error:
            if message := explain_import(error):
                error.add_note(message)
            raise

    return load_or_explain, list_names, names
