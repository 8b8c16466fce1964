"""From a graph to tensors: plans, their cache, and the way through autograd."""
