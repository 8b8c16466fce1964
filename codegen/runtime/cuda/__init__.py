"""Triton's compiler and the CUDA driver."""
