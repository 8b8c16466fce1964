"""The squared distances between two sets of points, as each library spells them."""

import torch

from lazyops import LazyTensor


def keops_tensor(tensor):
    from pykeops.torch import LazyTensor

    return LazyTensor(tensor.contiguous())


def paired(x, y):
    """Points of shapes (I, D) and (J, D) as (I, 1, D) and (1, J, D), after a batch axis if there is one."""
    return (x[:, None], y[None]) if x.ndim == 2 else (x[:, :, None], y[:, None])


def dense_distances(x, y):
    x_i, y_j = paired(x, y)
    return ((x_i - y_j) ** 2).sum(-1)


def expanded_distances(x, y):
    norms = (x * x).sum(-1, keepdim=True) + (y * y).sum(-1).unsqueeze(-2)
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(norms, x, y.mT, alpha=-2)


def product_distances(x, y):
    """For torch.compile, which stores the product alone and fuses the rest into its reader."""
    return (x * x).sum(-1, keepdim=True) + (y * y).sum(-1) - 2 * (x @ y.mT)


def lazy_distances(x, y):
    x_i, y_j = paired(LazyTensor(x), LazyTensor(y))
    return x_i.sqdist(y_j)


def keops_distances(x, y):
    x_i, y_j = map(keops_tensor, paired(x, y))
    return x_i.sqdist(y_j)


def nonnegative_expanded_distances(x, y):
    return expanded_distances(x, y).clamp_(min=0)
