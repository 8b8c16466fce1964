"""What depends on the insides or the version of torch and NumPy."""
