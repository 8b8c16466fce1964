"""The memory that a call may take beyond that of the order of its data."""

from __future__ import annotations

import torch

from lazyops._evaluation.strips.planning import workspace_of
from lazyops._options import Setting

# A pairwise value may be stored if this many of its size fit the workspace, as its gradient and a copy must.
SHARES_OF_WORKSPACE = 4


def spare_bytes(device: torch.device) -> int:
    return workspace_bytes(device) // SHARES_OF_WORKSPACE


def workspace_bytes(device: torch.device) -> int:
    return workspace_of(Setting.of(device, "torch"))
