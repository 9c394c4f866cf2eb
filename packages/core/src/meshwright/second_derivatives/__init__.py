"""Gives a kernel, whose backward pass autograd cannot follow, a second derivative."""
