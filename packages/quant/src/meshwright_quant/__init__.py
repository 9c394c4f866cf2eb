"""Quantization, mixed precision and FP8.

Most formats are used through `meshwright.quantize` and the plan. The names here are for a training loop of your own.
"""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
