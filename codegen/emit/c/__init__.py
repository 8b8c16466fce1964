"""Prints kernels as C."""
