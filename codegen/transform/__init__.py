"""From IR to IR, for every backend: splits, strips, runs and ranges."""
