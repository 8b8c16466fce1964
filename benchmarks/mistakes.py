"""The fraction of a result that is wrong, for results that are indices or counts."""

import torch

from benchmarks.distances import expanded_distances
from benchmarks.sampling import spaced

CHECKED_PAIRS = {"cuda": 2**29, "cpu": 2**24}
CHECKED_RADIUS_ROWS = 1024
CHECKED_RADIUS_PAIRS = {"cuda": 2**30, "cpu": 2**25}
# What rounding may do to a float32 sum of about a hundred squares.
DISTANCE_ROUNDING = 2e-6


def differences(expected, result):
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return 1.0
    return _fraction(result != expected)


def wrong_picks(x, y, picks):
    """The fraction that are repeated, or farther than the true one of their rank by more than rounding."""
    per_row = max(len(y), picks[0].numel() * y.shape[1])
    rows = spaced(x, count=CHECKED_PAIRS[x.device.type] // per_row)
    x, y, picks = x[rows].double(), y.double(), picks[rows].long().view(len(rows), -1)
    if picks.min() < 0 or picks.max() >= len(y):
        return 1.0

    def distances(indices):
        return ((x[:, None] - y[indices]) ** 2).sum(-1)

    # The expansion only chooses. The distances that are compared are direct.
    best = distances(expanded_distances(x, y).topk(picks.shape[1], largest=False).indices).sort().values
    farther = distances(picks) > best * (1 + DISTANCE_ROUNDING)
    repeated = picks.sort().values.diff() == 0
    return (farther.sum() + repeated.sum()).item() / picks.numel()


def wrong_pairs(x, y, squared_radius, pairs):
    """Those missing or spurious by more than rounding, over the true ones. All, if they are out of order."""
    i, j = pairs.unbind(1)
    in_range = (i >= 0) & (i < len(x)) & (j >= 0) & (j < len(y))
    if not in_range.all() or ((i * len(y) + j).diff() <= 0).any():
        return 1.0
    rows = spaced(x, count=min(CHECKED_RADIUS_ROWS, CHECKED_RADIUS_PAIRS[x.device.type] // len(y)))
    distances = expanded_distances(x[rows].double(), y.double())
    within = distances < squared_radius
    is_checked = within.new_zeros(len(x)).index_fill_(0, rows, True)[i]
    found = torch.zeros_like(within)
    found[torch.searchsorted(rows, i[is_checked]), j[is_checked]] = True
    is_clear = (distances - squared_radius).abs() > DISTANCE_ROUNDING * squared_radius
    return ((found != within) & is_clear).sum().item() / within.sum().item()


def wrong_running_maxima(dim, x, result):
    """Each entry must follow from the one before. That is exact, and far cheaper than torch's `cummax`."""
    x, values, indices = (tensor.movedim(dim, -1) for tensor in (x, *result))
    is_record = x >= values.roll(1, -1)
    is_record[..., 0] = True
    positions = torch.arange(x.shape[-1], device=x.device)
    wrong_values = values != torch.where(is_record, x, values.roll(1, -1))
    return _fraction(wrong_values | (indices != torch.where(is_record, positions, indices.roll(1, -1))))


def _fraction(is_wrong):
    return is_wrong.count_nonzero().item() / is_wrong.numel()
