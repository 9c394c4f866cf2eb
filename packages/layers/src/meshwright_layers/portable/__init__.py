"""Kernels made of the framework's own operations, so that they run on any device."""
