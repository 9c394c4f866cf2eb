"""Kernel dispatch, the first-use check, and the arithmetic that kernels share."""
