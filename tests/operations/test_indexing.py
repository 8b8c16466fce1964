import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.lower import bounds
from lazyops._evaluation.inspection import formula_of
from lazyops._graph import flatten
from tests.oracle import assert_same, check


def cube():
    return torch.arange(4 * 5 * 6.0).view(4, 5, 6)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, 2, -3],
        lambda x: x[:, None, 1:4, ::2],
        lambda x: x[..., 1::3, None],
        lambda x: x[None, ..., 0],
        lambda x: x[1:][:, ::2][1:, 1:],
        lambda x: x[3:1],
        lambda x: x[-100:100, np.int64(2)],
        lambda x: x[()],
        lambda x: x.permute(2, 0, 1),
        lambda x: x.transpose(0, -1).mT,
        lambda x: x[0].T,
        lambda x: x.unsqueeze(-1).unsqueeze(1).squeeze(1),
        lambda x: x[:1, :, :1].squeeze(),
        lambda x: x[:, :1].expand(2, -1, 3, 6),
        lambda x: torch.flip(x, (0, 2))[1:, :, ::2],
    ],
)
def test_views(target, view):
    assert_same(view(LazyTensor(cube()) + 1), view(cube() + 1))


def t(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    "key",
    [
        lambda: t(2, 0, -1),
        lambda: (t(2, 0), ...),
        lambda: (..., t([0, 1], [5, -6])),
        lambda: (t(0, 1), t(4, 2)),
        lambda: (t([0], [1]), slice(1, None), t(1, 2, 3)),
        lambda: (slice(None), t(0, 1), None, t(1, 2)),
        lambda: (1, slice(None), t(1, 2)),
        lambda: (torch.tensor(1), slice(None), t(1, 2)),
        lambda: (t(0, 3), 2, t(1, 2)),
        lambda: ([0, 2], slice(None), [[1], [2]]),
        lambda: t(1, 2).int(),
        lambda: t(True, False, True, True),
        lambda: (slice(None), cube()[0] % 4 == 0),
        lambda: (t(0, 1), slice(None), t(True, False, False, False, False, True)),
        lambda: (0, True),
        lambda: (..., False),
        lambda: torch.zeros(0, dtype=torch.int64),
    ],
)
def test_tensor_subscripts(target, key):
    assert_same((LazyTensor(cube()) * 2)[key()], (cube() * 2)[key()])


ITEMS = st.one_of(
    st.integers(-3, 3),
    st.builds(slice, st.none() | st.integers(-7, 7), st.none() | st.integers(-7, 7), st.integers(1, 3)),
    st.sampled_from(
        [None, True, torch.tensor(1), t(0, -2), t([1], [3], [0]), t(3), t(True, False, False, True)]
    ),
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(ITEMS, max_size=5), st.none() | st.integers(0, 5), st.booleans())
def test_any_subscript_means_what_it_means_in_torch(items, ellipsis_at, lazily):
    if ellipsis_at is not None:
        items.insert(ellipsis_at, ...)
    x = torch.arange(4 * 5 * 4 * 6).view(4, 5, 4, 6)
    key = tuple(LazyTensor(item) if lazily and torch.is_tensor(item) else item for item in items)
    try:
        expected = x[tuple(items)]
    except IndexError:
        with pytest.raises(IndexError):
            LazyTensor(x)[key]
    else:
        assert_same(LazyTensor(x)[key], expected)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gather_take_along_dim_and_index_select(target, dim):
    x, index = cube(), torch.randint(0, 4, (3, 1, 2))
    assert_same(torch.gather(LazyTensor(x), dim, index), x.gather(dim, index))
    assert_same(LazyTensor(x).index_select(dim, LazyTensor(t(3, 0, 3))), x.index_select(dim, t(3, 0, 3)))
    index = torch.randint(0, 4, (1, 1, 6)).transpose(dim, 2)
    assert_same(LazyTensor(x).take_along_dim(index - 4, dim), x.take_along_dim(index + x.shape[dim] - 4, dim))


def test_take_along_dim_of_the_flattened_tensor(target):
    x, index = cube().mT, t([5, 119], [0, 64])
    assert_same(LazyTensor(x).take_along_dim(index), x.contiguous().take_along_dim(index))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # torch, for a raw table and a short index
def test_a_lone_lazy_subscript_picks_along_the_last_axis(target):
    table, k = torch.randn(9), torch.randint(-9, 9, (3, 4))
    assert_same(LazyTensor(table)[LazyTensor(k)], table[k])
    assert_same(table[LazyTensor(k)], table[k])
    rows, k = torch.randn(5, 1, 9), torch.randint(0, 9, (1, 4, 1))
    assert_same(LazyTensor(rows)[LazyTensor(k)], rows[:, 0, k.flatten()][..., None])


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 2), (1, 1, 1)])
def test_an_ambiguous_lone_lazy_subscript_is_refused(shape):
    with pytest.raises(IndexError, match=r"t\[k, \.\.\.\].*take_along_dim"):
        LazyTensor(torch.ones(4, 3))[LazyTensor(torch.zeros(shape, dtype=torch.int64))]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_an_index_can_be_any_integer_expression(target, dtype):
    table, a, b = (
        torch.randn(300),
        torch.randint(0, 60, (40, 1)).to(dtype),
        torch.randint(0, 60, (50,)).to(dtype),
    )
    check(
        lambda table, a, b: table[a - b].amax(1),
        *(table, a, b),
        dense=lambda table, a, b: table[(a - b).long()].amax(1),
    )


def test_index_by_a_lazy_argmin(target):
    x, centres = torch.randn(50, 3), torch.randn(20, 3)
    nearest = LazyTensor(x)[:, None].sqdist(centres).argmin(1, lazy=True)
    picked = LazyTensor(centres)[nearest, ...]
    assert_same(picked, centres[torch.cdist(x.double(), centres.double()).argmin(1)])
    assert "bounds checks" not in picked.explain()


@pytest.mark.parametrize("bad", [2, -3, 10**9, 2**32, -(2**63)])
def test_an_index_out_of_range_raises_and_the_next_call_works(target, bad):
    index = t(0, bad)
    picked = LazyTensor(t(10, 20))[index]
    with pytest.raises(IndexError, match=rf"index {bad} is out of range .* size 2.* shape \(2,\)"):
        picked.sum()
    index[1] = -1
    assert picked.sum() == 30


def test_an_index_is_checked_even_for_an_axis_of_one(target):
    with pytest.raises(IndexError):
        LazyTensor(t(10))[t(1)].materialize()
    with pytest.raises(IndexError):
        LazyTensor(t(10, 20))[lazyops.arange(3)].materialize()


def test_negative_indices_wrap_only_where_torch_wraps_them(target):
    x = LazyTensor(t(10, 20))
    for picked in (x.gather(0, t(-1)), x.index_select(0, t(-1))):
        with pytest.raises(IndexError, match="index -1"):
            picked.materialize()


def test_unchecked_indices_are_clamped(target):
    with lazyops.options(check_bounds=False):
        assert_same(LazyTensor(t(10, 20, 30))[t(10**12, -1, -(10**12), 1)], t(30, 30, 10, 20))


def test_a_subscript_is_read_at_evaluation(target):
    index = torch.zeros(2, dtype=torch.int64, device="cpu")
    picked = LazyTensor(t(10, 20))[index]
    index[0] = 1
    assert_same(picked, t(20, 10))


def lazily(x):
    return {"lazy": True} if isinstance(x, LazyTensor) else {}


def gaps(arange):
    return arange(40)[:, None] - arange(30)


@pytest.mark.parametrize(
    ("index", "size"),
    [
        (lambda arange, data: gaps(arange).abs(), 40),
        (lambda arange, data: gaps(arange), 40),
        (lambda arange, data: arange(40)[:, None] + arange(30), 69),
        (lambda arange, data: arange(100)[10:50:2], 49),
        (lambda arange, data: data.to(torch.uint8).long(), 256),
        (lambda arange, data: (data > 0).cumsum(0, **lazily(data)), 51),
        (lambda arange, data: data.cummax(0, **lazily(data)).indices, 50),
    ],
    ids=["distance", "wrapped", "sum", "slice", "byte", "count", "running position"],
)
def test_an_index_is_checked_only_if_it_may_be_out_of_range(target, index, size):
    table, data = torch.randn(size), torch.randint(-1000, 1000, (50,))
    lazy = index(lazyops.arange, LazyTensor(data))
    picked = LazyTensor(table)[lazy]
    assert_same(picked, table[index(torch.arange, data)])
    assert "bounds checks" not in picked.explain() and "minimum(" not in picked.source()
    assert "bounds checks" in LazyTensor(table[1:])[lazy].explain()


@pytest.mark.parametrize(
    ("index", "good", "bad"),
    [
        (lambda data, k: gaps(lazyops.arange).clamp(-k, k) + k, 8, 9),
        (lambda data, n: data % n, 17, 18),
        (lambda data, n: lazyops.arange(34) // n, 2, 1),
    ],
    ids=["clamp", "remainder", "floor"],
)
def test_python_numbers_prove_an_index_for_their_call_alone(index, good, bad):
    table, data = LazyTensor(torch.randn(17)), LazyTensor(torch.arange(-50, 50))
    for number in (good, bad):
        picked = table[index(data, number)] * 0.5
        scalars = flatten([picked._node])[2]
        checked = bounds.with_checks(formula_of([picked._node]))
        assert bounds.proof_from_numbers(*checked)(scalars) == (number == good)
    assert table[index(data, good)].sum().isfinite()
    with pytest.raises(IndexError):
        table[index(data, bad)].sum()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, always: always.nonzero(),
        lambda x, always: (~always).nonzero(),
        lambda x, always: always.sum(1),
        lambda x, always: always.cumsum(1),
        lambda x, always: torch.where(always, x, x.cumsum(1)).sum(0),
        lambda x, always: torch.where(~always, x, -1.0).argmax(1),
        lambda x, always: (always & (x > 0)).any(1),
    ],
    ids=["all listed", "none listed", "count", "scan", "scan not taken", "argmax", "and"],
)
def test_a_mask_that_the_shapes_decide(target, formula):
    x = torch.randint(-9, 9, (20, 30)).float()
    lazy, dense = (arange(50)[:20, None] < arange(50)[20:] for arange in (lazyops.arange, torch.arange))
    assert_same(formula(LazyTensor(x), lazy), formula(x, dense))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: LazyTensor(x)[:, None].sqdist(x).topk(3, 1, largest=False, lazy=True).indices,
        lambda x: LazyTensor(x).T.reshape(-1) * 2,
    ],
    ids=["groups of topk", "reshape"],
)
def test_no_proof_rests_on_a_length_being_a_multiple(formula):
    with lazyops.options(backend="triton"):
        sources = [formula(torch.empty(length, 3)).source() for length in (20_479, 20_480)]
    assert len({(source.count("minimum("), source.count("_ok")) for source in sources}) == 1


def test_only_a_load_that_stays_in_bounds_in_every_lane_loses_its_mask():
    table, index = torch.randn(1000), torch.randint(1000, (4096,))
    source = (LazyTensor(table)[index] + torch.randn(5000)[:4096]).source()
    is_masked = {
        line.split("tl.load(")[1][0]: "_ok" in line for line in source.splitlines() if "tl.load(" in line
    }
    assert is_masked == {"x": False, "y": True, "z": True}
