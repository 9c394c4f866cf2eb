"""The Pallas kernels, each with the JAX code that launches it."""
