"""The slopes at kinks that differ between versions of torch, as the installed one has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lazyops._compat import torch_internals


def _slope_at_zero(function: Callable[[torch.Tensor], Any]) -> float:
    with torch_internals.recording_gradients(True):
        node = function(torch.zeros(1, device="cpu", requires_grad=True)).grad_fn
        slopes = node(torch.ones(1, device="cpu"))  # without the engine, which would start threads
    return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())


# All are 1 in torch 2.13. In 2.16 they are 0, 1/2 and 1/2.
CLAMP_AT_A_NUMBER = _slope_at_zero(lambda x: x.clamp_min(0))
CLAMP_AT_A_TENSOR = _slope_at_zero(lambda x: x.clamp_min(x.detach()))
FMAX_AT_A_TIE = _slope_at_zero(lambda x: x.fmax(x.detach()))
