"""Sums of complex terms. Their inputs and results are pairs of reals, in which errors are measured."""

import math

import torch
from torch import view_as_complex, view_as_real

from benchmarks.distances import keops_tensor, paired
from benchmarks.pieces import by_rows, fused, samples, strips

COUNT, STRIPS = 50_000, 64


def _fourier():
    def dense(k, x, c):
        return view_as_real(torch.exp(-2j * math.pi * (k @ x.T)) @ view_as_complex(c))

    def keops(k, x, c):
        k_i, x_j = map(keops_tensor, paired(k, x))
        waves = (-2 * math.pi * (k_i | x_j)).exp1j()
        return view_as_real((waves * keops_tensor(view_as_complex(c)[None, :, None])).sum(1)[:, 0])

    return fused(
        f"Fourier sum, {COUNT:,}², D=3",
        lambda scaled: (
            torch.rand(scaled(COUNT), 3),
            torch.rand(scaled(COUNT), 3),
            torch.randn(scaled(COUNT), 2),
        ),
        dense,
        by_rows(dense, samples),
        peers=("keops",),
        keops=keops,
    )


def _cauchy():
    def dense(*pairs):
        z, w, v = map(view_as_complex, pairs)
        return view_as_real((v / (z[:, None] - w)).sum(1))

    def keops(*pairs):
        z, w, v = map(view_as_complex, pairs)
        z_i, w_j, v_j = map(keops_tensor, (z[:, None, None], w[None, :, None], v[None, :, None]))
        return view_as_real((v_j / (z_i - w_j)).sum(1)[:, 0])

    return fused(
        f"Cauchy sum and gradients, {COUNT:,}²",
        lambda scaled: tuple(torch.randn(scaled(COUNT), 2) + shift for shift in (0, 10, 0)),
        dense,
        by_rows(dense, lambda z: strips(len(z), STRIPS)),
        peers=("keops",),
        keops=keops,
        backward=True,
    )


WORKLOADS = {"fourier": _fourier(), "cauchy-grad": _cauchy()}
