"""The matrix schedule. docs/tensor-cores.md has its method."""
