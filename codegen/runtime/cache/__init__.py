"""Compiled modules, in memory and on disk."""
