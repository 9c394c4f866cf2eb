"""Stand-ins in JAX: a pytree, and an interpreter of jaxprs that gives it the meaning of an array."""
