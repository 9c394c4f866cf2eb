"""Meshes, partition rules, the parallelism strategies that shard a model over devices, and the memory planner."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
