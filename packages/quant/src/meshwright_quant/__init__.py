"""Number formats for Meshwright. Most are used through `meshwright.quantize` and the plan; these are for own loops."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
