"""Sharded checkpoints that survive a kill at any moment, and resume on any mesh and in either framework."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
