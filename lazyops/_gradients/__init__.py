"""Derivatives as rules from graph to graph, so that the same compiler runs them, to any order."""
