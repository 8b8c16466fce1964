"""Pairs of point sets. Each function takes the two counts and the dimension, and returns x, y and a squared
bandwidth that suits them."""

import torch

BANDWIDTH_NEIGHBOUR = 100
BANDWIDTH_SAMPLE = 2000


def normal(rows, terms, width):
    return torch.randn(rows, width), torch.randn(terms, width), float(width)


def unit(rows, terms, width):
    """Normal points whose norms are near 1."""
    return torch.randn(rows, width) / width**0.5, torch.randn(terms, width) / width**0.5, 1.0


def digits(rows, terms, width):
    """Draws, with noise, from scikit-learn's digits: the test set of "Optical Recognition of Handwritten
    Digits", created by E. Alpaydin (1998) and kept in the UCI Machine Learning Repository."""
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    x, y = (_drawn(images, count) + 0.01 * torch.randn(count, width) for count in (rows, terms))
    distances = torch.cdist(x[:BANDWIDTH_SAMPLE].double(), y.double())
    return x, y, distances.topk(BANDWIDTH_NEIGHBOUR, largest=False).values[:, -1].median().item() ** 2


def moved(scale=1.0, offset=0.0):
    def points(*sizes):
        x, y, _ = unit(*sizes)
        return scale * x + offset, scale * y + offset, scale**2

    return points


def clusters(count, radius, spread=1.0):
    def points(rows, terms, width):
        centres = spread * torch.randn(count, width) / width**0.5
        x, y, _ = unit(rows, terms, width)
        return _drawn(centres, rows) + radius * x, _drawn(centres, terms) + radius * y, radius**2

    return points


def with_outlier(*sizes):
    x, y, bandwidth = unit(*sizes)
    x[0], y[0] = 1e6, -1e6
    return x, y, bandwidth


def against_itself(bandwidth):
    def points(*sizes):
        x, _, _ = unit(*sizes)
        return x, x, bandwidth

    return points


def _drawn(points, count):
    return points[torch.randint(len(points), (count,))]
