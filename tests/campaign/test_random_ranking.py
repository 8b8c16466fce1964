import math
import random

import pytest
import torch

from lazyops import LazyTensor
from tests import thresholds
from tests.campaign import seeds
from tests.operations.test_blocks import assert_ranked, distances, masks

INF, NAN = math.inf, math.nan
BESIDE = [[], [], [], ["wide_offsets"], ["low_thresholds"], ["general"], ["rank_1"], ["rank_2"]]
TABLES = [[0, -0.0, 1, -2, INF, -INF, NAN], [INF, INF, INF, NAN], [-INF, -INF, NAN], [*[NAN] * 9, INF]]


def summed(x):
    return x.sum(-1, lazy=True) if isinstance(x, LazyTensor) else x.sum(-1)


KEYS = [
    distances,
    lambda x, y: summed(x[..., None, :] * y) + y[:, 1],
    lambda x, y: summed(x * x)[..., None] + summed(y * y) - 2 * summed(x[..., None, :] * y),
    lambda x, y: summed((x[..., None, :] - y).abs()) - distances(x, y) * 2,
    lambda x, y: y[:, 1],
]


@pytest.mark.parametrize("seed", seeds(1))
def test_lists_under_a_block_mask_are_as_a_stable_sort(triton_target, monkeypatch, sanitized, seed):
    """Small integers are exact in every dtype, and tie."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    thresholds.apply(monkeypatch, *choices.choice(BESIDE))
    n, m, batch = choices.choice([33, 70]), choices.choice([32, 45, 100]), choices.choice([(), (), (2,)])
    rows = [0, 20, *sorted(choices.choices(range(20, n), k=choices.randrange(3))), n]
    columns = [0, 1, *sorted(choices.choices(range(1, m), k=choices.randrange(9))), m]
    keep = torch.rand(len(rows) - 1, len(columns) - 1) < choices.choice([0.3, 0.6, 0.95])
    keep[0, choices.choice([0, -1])] = True
    dtype = choices.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    if choices.random() < 0.3:
        values = torch.tensor(choices.choice(TABLES), dtype=dtype)
        exact = values[torch.randint(len(values), (*batch, n, m))]
        keys = LazyTensor(exact)
    else:
        width, formula = choices.choice([2, 3, 19]), choices.choice(KEYS)
        x, y = (torch.randint(-1, 2, (*shape, width)).to(dtype) for shape in ((*batch, n), (m,)))
        x[..., 1, 0], y[3, 0] = NAN, INF
        keys, exact = formula(LazyTensor(x), LazyTensor(y)), formula(x, y)
    k, largest = choices.choice([1, 3, 7, 20]), choices.random() < 0.5
    assert_ranked(keys, exact, *masks(rows, columns, keep), k, largest)
