"""The bases of LazyTensor, each with one kind of method, and the readers of their arguments."""
