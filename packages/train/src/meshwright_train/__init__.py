"""Fine-tuning for Meshwright: data, optimizers, the loop, and the commands that put them together."""

__version__ = "0.1.0"
