"""The rows' weights in a fit, on a scale that all ranks share, and the rows that are drawn by them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyops.distributed._ranks import OneProcess
from lazyops.solvers import _data

# Rows in the preconditioner's sample, for each centre. Half as many take twice the iterations.
SAMPLED_PER_CENTER = 4
# The sample changes only how soon the solution is reached, so no setting decides it.
_SAMPLE_SEED = 1729


class Sample(NamedTuple):
    """A sum over these points, with these shares, estimates a weighted mean over all rows."""

    points: Tensor
    shares: Tensor


class Weights:
    """Of this rank's rows. Those of weight zero are drawn for nothing, as if they were not there.

    values: in float64 on the CPU, with a mean of 1 over all ranks. None if all ranks' are the same.
    rows, counted: how many rows all ranks have, and how many of them weigh more than zero.
    """

    def __init__(self, given: Tensor | None, rows: int, ranks: OneProcess) -> None:
        self._ranks = ranks
        extremes = (1.0, 1.0) if given is None else (math.inf, 0.0)
        if given is not None and rows:
            extremes = given.min().item(), given.max().item()
        counts, lows, highs = zip(*ranks.gathered(lambda: (rows, *extremes)), strict=True)
        heaviest = _data.heaviest(max(highs))
        self.rows: int = sum(counts)
        self.values: Tensor | None = None
        if given is not None and min(lows) < heaviest:
            values = given / heaviest
            self.values = values * (self.rows / self._total(values))
            self._positions = self.values.nonzero()[:, 0]
            counts = tuple(ranks.gathered(lambda: len(self._positions)))
        self.counted: int = sum(counts)
        self._first, self._count = sum(counts[: ranks.rank]), counts[ranks.rank]

    def points(self, x: Tensor, picks: Tensor) -> Tensor:
        """These of all ranks' counted rows, with zeros for those that other ranks have."""
        is_here, own = self._own(picks)
        points = x.new_zeros(len(picks), x.shape[1])
        points[is_here.to(x.device)] = x[(own if self.values is None else self._positions[own]).to(x.device)]
        return points

    def sample(self, x: Tensor, centers: int, picks: Tensor | None) -> Sample | None:
        """For the preconditioner, and the same however the rows are sharded. `picks` are the drawn centres.

        The centres alone, with their own weights, would miss a few rows that carry most of the weight.
        """
        if self.values is None:
            return None
        weights = self.values[self._positions]
        chances = self._chances(weights, SAMPLED_PER_CENTER * centers)
        generator = np.random.Generator(np.random.PCG64(_SAMPLE_SEED).advance(self._first))
        is_taken = torch.from_numpy(generator.random(len(weights))) < chances
        if picks is not None:  # a centre far from the others may be the only row near itself
            is_taken[self._own(picks)[1]] = True
            chances = 1 - (1 - chances) * (1 - centers / self.counted)
        rows, shares = self._positions[is_taken], (weights / chances)[is_taken] / self.rows
        parts = self._ranks.gathered(lambda: (x[rows.to(x.device)].cpu(), shares))
        return Sample(*map(torch.cat, zip(*parts, strict=True)))

    def _chances(self, weights: Tensor, wanted: int) -> Tensor:
        """Of each row to be taken. Heavy rows matter most, but light ones are all there is in some places."""
        if wanted >= self.counted:
            return torch.ones_like(weights)
        roots = weights.sqrt()
        chances = (weights / self.rows + roots / self._total(roots) + 1 / self.counted) * (wanted / 3)
        # What rows have beyond a chance of 1 goes to the others.
        while (expected := self._total(chances.clamp_(max=1))) < 0.95 * wanted:
            chances *= wanted / expected
        return chances

    def _own(self, picks: Tensor) -> tuple[Tensor, Tensor]:
        is_here = (picks >= self._first) & (picks < self._first + self._count)
        return is_here, picks[is_here] - self._first

    def _total(self, values: Tensor) -> float:
        return sum(self._ranks.gathered(lambda: values.sum().item()))
