"""A flat graph with opaque nodes, as programs of the compiler's and calls of torch on strips of rows."""
