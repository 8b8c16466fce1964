"""Falkon's objective as a dense least-squares problem in float64."""

import numpy as np


def ridge(kernel, x, y, centers, penalty, weights=None, fit_intercept=True):
    """The predictions at `x`, and the intercept, which is the coefficient of a column of ones."""
    x, y, centers = (np.asarray(each, float) for each in (x, y, centers))
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    roots = np.sqrt(weights / weights.sum())
    values, vectors = np.linalg.eigh(kernel(centers))
    design = np.c_[kernel(x, centers), np.full(len(x), float(fit_intercept))]
    penalised = np.c_[np.sqrt(penalty * values.clip(0))[:, None] * vectors.T, np.zeros(len(centers))]
    targets = np.r_[(roots * y.T).T, np.zeros((len(centers), *y.shape[1:]))]
    solution = np.linalg.lstsq(np.r_[roots[:, None] * design, penalised], targets)[0]
    return design @ solution, solution[-1]
