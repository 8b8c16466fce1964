"""Prints scheduled kernels as Python modules that people can read and run."""
