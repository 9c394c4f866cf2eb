"""Training for Meshwright: a loop with extensions, optimizers, compiled steps, and the fine-tuning commands."""

from meshwright.lazy import attach_stub

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
