"""Selections by a mask or a triangle of indices, whose positions are listed only if a formula needs them."""
