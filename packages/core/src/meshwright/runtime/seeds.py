"""Seeded random numbers that depend on a seed and a name, never on the framework or the mesh."""

import hashlib

import numpy as np

__all__ = ["generator"]


def generator(seed: int, name: str) -> np.random.Generator:
    """A NumPy random generator for one purpose.

    Args:
        seed: The plan's seed.
        name: The purpose, such as a parameter's name or "epoch 3". Each name has its own stream.
    """
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
