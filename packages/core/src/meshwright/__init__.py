"""Scale transformer training in PyTorch and JAX from one plan.

Names are imported on first use, so importing this package costs almost nothing.
"""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
