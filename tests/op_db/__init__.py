"""torch's own operator samples, under `fuse` and without it. docs/testing.md has the command."""
