"""The schedule of the torch backend."""
