"""The ways to write a formula. Each builds the same graph."""
