"""Starts a run's processes, and recognises those that another program started."""

__version__ = "0.1.0"
