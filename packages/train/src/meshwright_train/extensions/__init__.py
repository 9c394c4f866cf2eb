"""The extensions (callbacks) that come with the loop. Each is imported on first use."""

from meshwright.lazy import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
