"""Lets a step decide from a batch's ids without waiting for the device. A JAX step decides nothing from them."""
