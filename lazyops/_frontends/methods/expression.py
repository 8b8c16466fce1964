"""What the front ends take from the graph, to wrap a node and to read an argument."""

from lazyops._graph.expression import Expression, Pending, node_of, number_of, operand_of, operand_or_none

__all__ = ["Expression", "Pending", "node_of", "number_of", "operand_of", "operand_or_none"]
