"""Triton kernels for Meshwright's ops. Dispatch finds them; `triton_call` is for kernels of your own."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
