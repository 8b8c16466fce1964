"""KeOps's LazyTensor, before it is tied to torch or NumPy."""
