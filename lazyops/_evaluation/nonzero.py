"""The positions of a formula's nonzero elements. Their number depends on the data, so they are never lazy."""

from __future__ import annotations

import torch

from lazyops._evaluation.shortcuts import evaluate_built
from lazyops._graph import Node, leaves, views
from lazyops._graph.elementwise import truth


def nonzero_node(source: Node) -> Node:
    if not source.numel:
        return leaves.filled((0, len(source.shape)), 0, torch.int64, source.device)
    flags = truth(source if source.shape else views.unsqueeze(source, 0))
    return Node("nonzero", None, (0, len(flags.shape)), torch.int64, (flags,))


def positions(source: Node, as_tuple: bool) -> torch.Tensor | tuple[torch.Tensor, ...]:
    found = evaluate_built(nonzero_node, source)
    return found.unbind(1) if as_tuple else found if source.shape else found[:, :0]
