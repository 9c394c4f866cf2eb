"""Replays a step's kernels without its Python. JAX needs none of this, since `jit` does it."""
