"""What runs an op: the choice of a kernel, its first-use check, and the arithmetic that kernels share."""
