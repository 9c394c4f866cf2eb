"""Models for Meshwright: loading, adapters, saving and export, and the portable kernels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

__version__ = "0.1.0"
__all__ = ["Pretrained"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Lazily, because plugin discovery imports this package.
        if name != "Pretrained":
            raise AttributeError(f"module 'meshwright_layers' has no attribute {name!r}")
        from meshwright_layers.pretrained import Pretrained

        return Pretrained
