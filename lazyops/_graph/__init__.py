"""The tensor graph: nodes, the operations that build them, and the flat graphs that they flatten to."""

from lazyops._graph.nodes import *  # noqa: F403
