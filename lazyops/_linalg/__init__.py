"""What `lazyops.linalg` offers."""
