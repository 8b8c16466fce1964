"""What `lazyops.linalg` and `fuse` share, on plain tensors."""
