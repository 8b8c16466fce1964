"""A LazyTensor remembers the call that made it, and builds its node only when that is needed.

So a repeated expression goes to its kernels without a graph, and a tracer can be given the calls.
"""
