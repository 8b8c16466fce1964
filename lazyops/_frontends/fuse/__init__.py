"""`@lazyops.fuse`: plain torch code whose operations build a formula instead of running."""
