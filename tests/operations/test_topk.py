import math

import pytest
import torch

from lazyops import LazyTensor
from lazyops._expansion import selection
from tests import thresholds
from tests.operations.test_elementwise import DTYPES
from tests.oracle import assert_same

both_ends = pytest.mark.parametrize("largest", [True, False])


def first_of_a_stable_sort(x, k, dim=-1, largest=True):
    order = x.cpu().sort(dim=dim, descending=largest, stable=True)
    return tuple(each.narrow(dim, 0, k).to(x.device) for each in order)


def check_topk(x, k, dim=-1, largest=True):
    assert_same(tuple(LazyTensor(x).topk(k, dim, largest)), first_of_a_stable_sort(x, k, dim, largest))


def awkward(dtype, shape):
    """Few distinct values, among them whatever could stand for padding."""
    if dtype.is_floating_point:
        values = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, torch.finfo(dtype).min]
    elif dtype is torch.bool:
        values = [False, True]
    else:
        limits = torch.iinfo(dtype)
        values = [limits.min, limits.min + 1, 0, limits.max - 1, limits.max]
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)]


@pytest.fixture(autouse=True)
def _small_tables_are_selected_from(monkeypatch, empty_cache):
    thresholds.force(selection.Limits, sorted_elements=0)


@pytest.fixture
def narrow_groups(monkeypatch, empty_cache):
    thresholds.apply(monkeypatch, "narrow_groups")


@both_ends
def test_every_k(target, largest):
    x = awkward(torch.float32, (3, 9))
    for k in range(10):
        check_topk(x, k, largest=largest)


@both_ends
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_at_its_extremes(target, narrow_groups, dtype, largest):
    x = awkward(dtype, (4, 21))
    ordered = x.flatten().cpu().sort().values
    x[0], x[1] = ordered[0].item(), ordered[-1].item()
    check_topk(x, 3, largest=largest)


@pytest.mark.parametrize("length", [31, 32, 33, 255, 256, 257])
def test_the_last_element_wins_once(target, length):
    x = torch.arange(length) // 2 * torch.tensor([[1.0], [-1.0]])
    check_topk(x, 1 if length < 100 else 4)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_along_any_axis(target, dim):
    check_topk(torch.randint(5, (70, 3, 4)).float().transpose(1, 2), 2, dim)


@both_ends
def test_groups_with_nan_and_infinity(target, largest):
    x = torch.randint(-700, 700, (2, 4099)).float()
    x[1, [5, 4098]], x[1, [77, 4097]] = math.nan, -math.inf
    check_topk(x, 3, largest=largest)


def test_padding_never_wins(target):
    x = LazyTensor(torch.tensor([1, math.inf, math.inf]))
    assert x.topk(2, largest=False).indices.tolist() == [0, 1]
    for k in (5, -1):
        with pytest.raises(RuntimeError, match=rf"k = {k} .* \(3,\)"):
            x.topk(k)


def test_no_dimensions_and_empty_ones(target):
    assert_same(tuple(LazyTensor(torch.tensor(2.0)).topk(1)), (torch.tensor(2.0), torch.tensor(0)))
    check_topk(torch.empty(0, 3), 2)
    check_topk(torch.empty(0, 3), 0, dim=0)


def test_an_axis_that_the_value_does_not_depend_on(target):
    x = torch.randn(3, 1)
    assert_same(tuple(LazyTensor(x).expand(3, 70).topk(2)), first_of_a_stable_sort(x.expand(3, 70), 2))


def test_nearest_neighbours_stay_lazy(target):
    x, y, labels = torch.randint(9, (5, 1, 2)).float(), torch.randint(9, (150, 2)).float(), torch.arange(150)
    values, indices = LazyTensor(x).sqdist(y).topk(k=3, dim=1, largest=False, sorted=False, lazy=True)
    expected = first_of_a_stable_sort(((x - y) ** 2).sum(-1), 3, largest=False)
    assert_same(values.sum(1), expected[0].sum(1))
    assert_same(LazyTensor(labels * 7)[indices], expected[1] * 7)


@both_ends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_pairwise_result_is_found_one_by_one(target, narrow_groups, monkeypatch, dtype, largest):
    monkeypatch.delattr(selection, "_by_groups")
    mask, a, b = awkward(torch.bool, (5,)), awkward(dtype, (20, 1, 5)), awkward(dtype, (24, 5))
    found = torch.where(mask, LazyTensor(a), b).topk(3, largest=largest, lazy=True)
    values, indices = first_of_a_stable_sort(torch.where(mask, a, b), 3, largest=largest)
    weights = torch.arange(1, 25)[:, None]
    assert_same((found.indices * weights).sum(1), (indices * weights).sum(1))
    assert_same((found.values.diagonal()).amax(0), values.diagonal().amax(0))


def test_the_signature_ignores_the_lengths_of_long_axes():
    def signature(terms, k=5, largest=False):
        distances = LazyTensor(torch.empty(100, 1, 3)).sqdist(torch.empty(terms, 3))
        return distances.topk(k, 1, largest, lazy=True).indices.signature()

    assert signature(50) == signature(5000) == signature(10**6)
    assert len({signature(50), signature(50, k=6), signature(50, largest=True)}) == 3


def test_a_last_strip_that_reaches_back_to_an_odd_row(triton_target, sanitized):
    """The strips have a multiple of 16 rows, so their loads would be vectors if they started at one too."""
    thresholds.apply(None, "narrow_groups")
    x, y = torch.randn(255, 5), torch.randn(31, 5)
    nearest = LazyTensor(x)[:, None].sqdist(y).topk(1, 1, largest=False, lazy=True).values
    assert "for start0 in [0, 127]" in nearest.source()
    exact = (x[:, None].double() - y.double()).square().sum(2).amin(1, keepdim=True)
    torch.testing.assert_close(nearest.materialize().double(), exact, rtol=1e-5, atol=1e-6)
