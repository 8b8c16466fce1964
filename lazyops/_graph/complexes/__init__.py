"""Complex numbers. A node may have a complex dtype until its graph is evaluated, and is then split in two."""
