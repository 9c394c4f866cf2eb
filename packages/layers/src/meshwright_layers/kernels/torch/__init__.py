"""The portable kernels for PyTorch."""
