"""Random numbers that depend on a seed and a name, never on the framework or the mesh."""

import hashlib

import numpy as np

__all__ = ["generator"]


def generator(seed: int, name: str) -> np.random.Generator:
    """The stream for one purpose, such as a parameter's name or "epoch 3"."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
