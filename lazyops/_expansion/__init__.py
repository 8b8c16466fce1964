"""From a flat graph to a formula: the graph's own kinds of node, spelled in the compiler's."""

from lazyops._expansion.spelling import Layout, for_compiler

__all__ = ["Layout", "for_compiler"]
