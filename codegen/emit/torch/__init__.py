"""Prints kernels as calls of torch."""
