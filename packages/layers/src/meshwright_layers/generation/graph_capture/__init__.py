"""Graph capture: runs a step of decoding again without its Python. JAX has `jit` for that."""
