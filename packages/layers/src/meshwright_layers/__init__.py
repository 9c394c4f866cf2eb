"""Transformer layers and models for Meshwright: loading, adapters, generation, export, and the portable kernels.

The layers are in `meshwright_layers.torch` and `meshwright_layers.jax`.
"""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
