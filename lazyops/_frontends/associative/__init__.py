"""Scans with the user's own combine function."""

from lazyops._frontends.associative.scanning import associative_scan

__all__ = ["associative_scan"]
