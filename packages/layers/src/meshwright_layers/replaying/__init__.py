"""Runs a step again without its Python, as a CUDA graph does on a GPU. JAX has `jit` for that."""
