"""Large values that are not pairwise, though they are far larger than the inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from lazyops._graph import Node, sorting, walk

# An axis of pairs is longer than the first. Two that are longer than the second are pairs, whatever the data.
MAX_FEATURES, MAX_WIDTH = 64, sorting.MAX_KEPT


def has_two_sides(shape: Sequence[int], data: Collection[Sequence[int]]) -> bool:
    """Whether it has two long axes that no tensor of the data has together."""
    lengths = {size for each in data for size in each if size > MAX_FEATURES}
    long = Counter(size for size in shape if size in lengths or size > MAX_WIDTH)
    return long.total() >= 2 and not any(long <= Counter(each) for each in data)


def is_of_neighbours(root: Node, is_small: Callable[[Node], bool], data: Collection[Sequence[int]]) -> bool:
    """Whether it is made from the few terms that a `topk` keeps of each row, and from small values."""
    found: set[Node] = set()
    for node in walk([root]):
        is_kept = node.kind == "topk" or sorting.as_topk(node) is not node
        follows = not found.isdisjoint(node.operands) and all(
            x in found or is_small(x) for x in node.operands
        )
        if (is_kept or follows) and not has_two_sides(node.shape, data):
            found.add(node)
    return root in found
