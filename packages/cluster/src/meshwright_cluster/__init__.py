"""Starts a run's processes and keeps them going, and recognises those that another program started."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
