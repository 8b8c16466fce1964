"""The tensor graph: nodes, the operations that build them, and the recipes that they flatten to."""

from lazyops._graph.nodes import *  # noqa: F403
