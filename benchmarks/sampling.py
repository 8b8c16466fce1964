"""Evenly spaced rows, on which a result is checked where checking all of it would cost too much."""

import torch

CHECKED_ROWS = 64


def spaced(tensor, axis=0, count=CHECKED_ROWS):
    length = tensor.shape[axis]
    count = min(count, length)
    return torch.arange(count, device=tensor.device) * (length - 1) // max(count - 1, 1)


def rows_of(tensor, rows, axis=0):
    return tensor[(slice(None),) * axis + (rows,)]


def sample(tensor, axis=0):
    return rows_of(tensor, spaced(tensor, axis), axis)
