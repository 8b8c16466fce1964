"""A search for formulas on which `fuse` is far behind dense torch, or breaks a promise."""
