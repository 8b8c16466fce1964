"""Reductions and kernel products whose long axis is sharded over the ranks of `torch.distributed`."""

from lazyops.distributed._all_reduce import all_reduce, replicated
from lazyops.distributed._ranks import RankError
from lazyops.distributed._sharded import Sharded

__all__ = ["RankError", "Sharded", "all_reduce", "replicated"]
