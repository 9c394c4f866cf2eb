"""The portable kernels for JAX."""
