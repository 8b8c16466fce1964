"""Cholesky factors that store one triangle only, and whose solves are a few matrix products.

Torch's take a square for the matrix, another for each factor and a third for a factor's product with itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

PANEL_WIDTH = 1024

# A lower triangle is a list of panels. Each has some adjacent columns, from their first diagonal entry down.
Panels = list[Tensor]


def cholesky(size: int, panel: Callable[[int, int], Tensor], shift: float) -> Panels | None:
    """Of S + shift I, or None if that is not definite. `panel(a, b)` is a new tensor of S[a:, a:b]."""
    factor: Panels = []
    for start in range(0, size, PANEL_WIDTH):
        columns = panel(start, min(start + PANEL_WIDTH, size))
        height, width = columns.shape
        columns.diagonal().add_(shift)
        for earlier in factor:
            below = earlier[-height:]
            columns.addmm_(below, below[:width].mT, alpha=-1)
        top, failure = torch.linalg.cholesky_ex(columns[:width])
        if failure:
            return None
        columns[:width] = top
        columns[width:] = torch.linalg.solve_triangular(top.mT, columns[width:], upper=True, left=False)
        factor.append(columns)
    return factor


def gram_panel(factor: Panels, start: int) -> Tensor:
    """The panel of LᵀL that starts at this column."""
    own, *_ = later = factor[start // PANEL_WIDTH :]
    columns = torch.empty_like(own)
    for other, rows in zip(later, columns.split(PANEL_WIDTH), strict=True):
        torch.mm(other.mT, own[-len(other) :], out=rows)
    return columns


def gram_panels(size: int, blocks: Iterable[Tensor]) -> Panels:
    """Those of the sum of B Bᵀ over the blocks, each of `size` rows."""
    panels: Panels = []
    for block in blocks:
        starts = range(0, size, PANEL_WIDTH)
        panels = panels or [block.new_zeros(size - at, min(PANEL_WIDTH, size - at)) for at in starts]
        for start, panel in zip(starts, panels, strict=True):
            panel.addmm_(block[start:], block[start : start + PANEL_WIDTH].mT)
    return panels


def row_sum(factor: Panels) -> Tensor:
    """The sum of the rows of L, as a column."""
    return torch.cat([panel.sum(0) for panel in factor])[:, None]


def solved(factor: Panels, b: Tensor) -> Tensor:
    """L⁻¹ b, for a factor that is needed as it is."""
    x = b.clone(memory_format=torch.contiguous_format)
    for panel in factor:
        width, rows = panel.shape[1], x[-len(panel) :]
        rows[:width] = torch.linalg.solve_triangular(panel[:width], rows[:width], upper=False)
        rows[width:].addmm_(panel[width:], rows[:width], alpha=-1)
    return x


class Inverse:
    """That of a factor L, whose memory it takes over: each panel's top becomes its own inverse."""

    def __init__(self, factor: Panels) -> None:
        self._panels = [(panel[: panel.shape[1]], panel[panel.shape[1] :]) for panel in factor]
        for top, _ in self._panels:
            identity = torch.eye(len(top), dtype=top.dtype, device=top.device)
            top.copy_(torch.linalg.solve_triangular(top, identity, upper=False))

    def times(self, b: Tensor) -> Tensor:
        """L⁻¹ b."""
        solved, rest = [], b
        for top, below in self._panels:
            solved.append(top @ rest[: len(top)])
            rest = torch.addmm(rest[len(top) :], below, solved[-1], alpha=-1)
        return torch.cat(solved)

    def transposed_times(self, b: Tensor) -> Tensor:
        """L⁻ᵀ b."""
        x = b.clone(memory_format=torch.contiguous_format)
        for (top, below), rows in zip(self._panels[::-1], x.split(PANEL_WIDTH)[::-1], strict=True):
            rest = torch.addmm(rows, below.mT, x[len(x) - len(below) :], alpha=-1)
            torch.mm(top.mT, rest, out=rows)
        return x
