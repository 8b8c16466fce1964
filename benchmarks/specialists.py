"""Libraries that each cover one formula, called so that they return what our workload returns.

They get float32 inputs, and their time includes any squared norms that they need.
"""

import torch

# The fastest on an H200 of eight of the tiles that its own tuner tries. The tuner compiles all 44.
SINKHORN_TILE = {"block_m": 128, "block_n": 128, "block_k": 16, "num_warps": 4, "num_stages": 3}


def flash_kmeans(x, y):
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    return euclid_assign_triton(x[None], y[None], _squared_norms(x)[None])[0]


def flash_sinkhorn(x, y, g):
    from flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid import flashsinkhorn_lse

    # It returns -eps logsumexp(2 x·y / eps + bias), so the norms go into the bias and the result.
    potential = flashsinkhorn_lse(x, y, g - 10 * _squared_norms(y), eps=0.1, **SINKHORN_TILE)
    return -10 * (potential + _squared_norms(x))


def flashlib(x, y):
    from flashlib import flash_knn

    return flash_knn(x, y, 10, return_distances=False)


def _squared_norms(points):
    return torch.linalg.vector_norm(points, dim=1).square()
