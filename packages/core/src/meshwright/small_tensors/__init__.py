"""Updates many small tensors as one. XLA does that by itself."""
