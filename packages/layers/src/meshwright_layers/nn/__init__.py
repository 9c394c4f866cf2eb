"""Transformer building blocks, written once for both frameworks. They know nothing of whole models or of files."""
