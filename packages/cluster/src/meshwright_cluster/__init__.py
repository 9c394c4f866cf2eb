"""Executors that launch a run's workers and restart them after a failure, and detection of other launchers."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
