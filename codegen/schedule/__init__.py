"""Turns tasks into kernels: tiles, loops, packed operands and splits over the grid."""
