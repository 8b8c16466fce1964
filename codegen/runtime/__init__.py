"""Compiles, caches and launches generated modules."""
