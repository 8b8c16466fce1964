"""The C compiler and its threads."""
