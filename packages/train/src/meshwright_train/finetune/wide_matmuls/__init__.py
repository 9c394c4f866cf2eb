"""Keeps a 16-bit precision usable on a CPU that has no instructions for it. XLA does that by itself."""
