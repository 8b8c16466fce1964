import numpy as np
import pytest
import torch

from lazyops.keops import numpy as keops_numpy
from lazyops.keops import torch as keops_torch
from tests.keops.comparing import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dim", "size"), [(1, 0.1), (3, 0.4), (40, 0.05)])
def test_grid_labels_are_the_ranks_of_the_cells(device, dim, size):
    x = torch.randn(50, dim, dtype=torch.float64, device=device).repeat(2, 1)
    labels, points = keops_torch.cluster.grid_cluster(x, size), x.cpu().numpy()
    assert (labels.dtype, labels.device) == (torch.int32, x.device)

    def ranks(coordinates):
        return np.unique(np.floor(coordinates / size), axis=0, return_inverse=True)[1].ravel().tolist()

    assert labels.tolist() == ranks(points - points.min(0))
    assert keops_numpy.cluster.grid_cluster(points, np.full(dim, size)).tolist() == ranks(points)


@pytest.mark.parametrize("device", DEVICES)
def test_ranges_centroids_and_sorting(device):
    x = torch.tensor([[4.0], [0], [6], [1], [5]], device=device)
    labels, weights = x.new_tensor([1, 0, 1, 0, 1], dtype=torch.int32), x.new_tensor([2, 1, 1, 1, 1])
    ranges, centroids, totals = keops_torch.cluster.cluster_ranges_centroids(x, labels, weights=weights)
    assert (ranges.tolist(), centroids.tolist(), totals.tolist()) == (
        [[0, 2], [2, 5]],
        [[0.5], [4.75]],
        [2, 4],
    )
    assert keops_torch.cluster.cluster_centroids(x, labels).tolist() == [[0.5], [5]]
    (points, _), ordered = keops_torch.cluster.sort_clusters((x, weights), labels)
    assert (points.flatten().tolist(), ordered.tolist()) == ([0, 1, 4, 6, 5], [0, 0, 1, 1, 1])


def test_the_numpy_helpers_make_a_block_sparse_product():
    cluster, x = keops_numpy.cluster, np.random.default_rng(0).random((60, 2), np.float32)
    labels = cluster.grid_cluster(x, 0.3)
    ranges, centroids, sizes = cluster.cluster_ranges_centroids(x, labels)
    assert (ranges.dtype, centroids.dtype, sizes.dtype) == (np.int64, np.float32, np.float64)
    x, labels = cluster.sort_clusters(x, labels)
    keep = centroids[:, None, 0] < centroids[:, 1]
    blocks = cluster.from_matrix(ranges, ranges, keep)
    matrix, dense = keops_numpy.Vi(x) | keops_numpy.Vj(x), x @ x.T * keep[labels][:, labels]
    assert_close(matrix.sum(1, ranges=blocks)[:, 0], dense.sum(1), 1e-5)
    assert_close(matrix.sum(1, ranges=cluster.swap_axes(blocks))[:, 0], dense.sum(0), 1e-5)


def test_wrong_inputs_are_named():
    cluster, ranges = keops_torch.cluster, torch.tensor([[0, 2], [2, 3]])
    with pytest.raises(ValueError, match="must be finite"):
        cluster.grid_cluster(torch.tensor([[0], [torch.nan]]), 0.1)
    with pytest.raises(ValueError, match=r"\(3,\) does not have one entry for each row of \(4, 2\)"):
        cluster.sort_clusters(torch.zeros(4, 2), torch.zeros(3, dtype=torch.int32))
    with pytest.raises(ValueError, match=r"but has shape \(2, 3\)"):
        cluster.from_matrix(ranges, ranges, torch.ones(2, 3, dtype=torch.bool))


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "cauchy", "inverse_multiquadric"])
def test_the_dense_kernels_and_their_gradients(kernel):
    x, y, p, q = (torch.rand(size, 2, dtype=torch.float64) for size in (4, 5, 5, 4))
    r = torch.cdist(x.requires_grad_(), y) / 0.7
    values = {"gaussian": (-(r**2)).exp(), "laplacian": (-r).exp(), "cauchy": 1 / (1 + r**2)}
    expected, utils = values.get(kernel, (1 + r**2).rsqrt()), keops_numpy.utils
    assert_close(keops_torch.utils.torch_kernel(x, y, 0.7, kernel), expected)
    (gradient,) = torch.autograd.grad((q * (expected @ p)).sum(), x)
    x, y, p, q = (each.detach().numpy() for each in (x, y, p, q))
    assert_close(utils.chain_rules(q, x, y, utils.grad_np_kernel(x, y, 0.7, kernel), p), gradient.numpy())
