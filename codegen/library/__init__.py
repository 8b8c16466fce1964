"""Kernels that are templates, and do not come from the IR."""
