"""Histograms, searches and scatters beside dense torch. Operands are exact, so no term changes its bin."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.conftest import without_interpreter
from tests.oracle import assert_accurate, assert_same

pytestmark = pytest.mark.usefixtures("any_backend")
NAN, INF = math.nan, math.inf
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def gaps(x, y):
    return (x[:, None] - y).abs()


def sides(dtype=torch.float32, n=37, m=70):
    return [(torch.randint(64, (size,)) / 16).to(dtype) for size in (n, m)]


def on_cpu(function, *tensors):
    """For what torch has no kernel for on a GPU."""
    with torch.device("cpu"):
        results = function(*(each.cpu() for each in tensors))
    return [each.to(tensors[0].device) for each in results]


def same_with_gradients(function, *tensors, order=1):
    """`function` also takes what makes a tensor lazy."""
    found = []
    for wrap in (LazyTensor, lambda x: x):
        leaves = [x.clone().requires_grad_() for x in tensors]
        found.append(results := [value := function(wrap, *leaves)])
        for _ in range(order):
            weights = torch.arange(1, value.numel() + 1).view(value.shape)
            loss = (value * weights).square().sum() if order > 1 else (value * weights).sum()
            results += torch.autograd.grad(loss, leaves, create_graph=order > 1, materialize_grads=True)
            value = results[-1]
    torch.testing.assert_close(*found, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histc_puts_values_on_edges_where_torch_does(target, dtype):
    tenths = torch.arange(-3, 40, dtype=dtype) / 10
    x = torch.cat([tenths, tenths.nextafter(tenths + 1), tenths.nextafter(tenths - 1)])
    y = torch.tensor([0, 0.1, 0.7, NAN, INF, -INF], dtype=dtype)
    for bins, low, high in ((30, 0, 3), (17, 0.1, 1.8), (21, -0.3, 0.4)):
        assert_same(
            (LazyTensor(x)[:, None] + y).histc(bins, low, high), (x[:, None] + y).histc(bins, low, high)
        )


@pytest.mark.parametrize(
    "values", [[1.0, 2.5, 4.0, 2.0], [2.0, 2.0], [2e30, 2e30], [], 3.0], ids=lambda x: str(x)[:9]
)
def test_an_empty_range_is_that_of_the_data(values):
    x = torch.tensor(values)
    assert_same(torch.histc(LazyTensor(x), 4), torch.histc(x, 4))
    assert_same(LazyTensor(x).histc(bins=4, min=2, max=2), x.histc(bins=4, min=2, max=2))
    if x.numel() != 2 or x[0] < 1e30:
        torch.testing.assert_close([*torch.histogram(LazyTensor(x), 3)], [*torch.histogram(x, 3)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_counted_in_integers_and_rounded_once(dtype):
    x, y = sides(dtype, 150, 150)
    assert_same(gaps(LazyTensor(x), y).histc(2, 0, 4), gaps(x, y).float().histc(2, 0, 4).to(dtype))


@pytest.mark.parametrize("target", [("c", "cpu")], indirect=True)
def test_counts_are_exact_beyond_the_integers_of_float32(target):
    x = LazyTensor(torch.zeros(4501))
    d = gaps(x, x).flatten()
    assert d.long().bincount().tolist() == [4501**2]
    assert_same(d.histc(2, 0, 1), torch.tensor([4501.0**2, 0]))
    assert_same(torch.zeros(1).index_add(0, d.long(), d + 1), torch.tensor([4501.0**2]))


@pytest.mark.parametrize("density", [False, True])
@pytest.mark.parametrize("bins", ["even", "edges"])
def test_histogram(target, bins, density):
    x, y = torch.arange(-3, 40) / 10, torch.tensor([0, 0.1, 0.7, 0.3, NAN, INF])
    edges = torch.tensor([0.1, 0.2, 0.4, 0.5, 0.9, 1.7, 3.3])

    def histogram(wrap, x, y, edges):
        d, options = wrap(x)[:, None] + y, {"range": (0.1, 3.4)} if bins == "even" else {}
        weight = (d * 8).floor() if density else None
        return torch.histogram(d, 33 if options else edges, weight=weight, density=density, **options)

    actual, (hist, expected) = (
        histogram(LazyTensor, x, y, edges),
        on_cpu(lambda *tensors: histogram(lambda x: x, *tensors), x, y, edges),
    )
    torch.testing.assert_close(actual.bin_edges, expected)
    torch.testing.assert_close(actual.hist, hist, rtol=1e-6, atol=0)


def test_weights_get_the_gradient_of_their_bin():
    x, y = sides(torch.float64)
    edges = torch.tensor([0.5, 1, 2, 3.0], dtype=torch.float64)

    def dense(x, y):
        d = gaps(x, y)
        index = (torch.bucketize(d, edges, right=True) - 1).clamp(0, 2).flatten()
        return x.new_zeros(3).index_add(0, index, d.sin().where((d >= 0.5) & (d <= 3), 0).flatten())

    def histogram(wrap, x, y):
        d = gaps(wrap(x), y)
        return d.histogram(edges, weight=d.sin()).hist if wrap is LazyTensor else dense(x, y)

    def bincount(wrap, x, y):
        d = gaps(wrap(x), y).flatten()
        return (
            d.long().bincount(d.sin())
            if wrap is LazyTensor
            else x.new_zeros(4).index_add(0, d.long(), d.sin())
        )

    same_with_gradients(histogram, x, y)
    same_with_gradients(bincount, x, y)


@pytest.mark.parametrize("weights", [None, torch.float32, torch.float16, torch.int32])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_bincount(dtype, weights):
    x, y = sides()

    def counts(x, minlength):
        d = gaps(x, y).view(-1)
        return torch.bincount((d * 4).to(dtype), weights and d.to(weights), minlength)

    for minlength in (0, 40):
        assert_same(counts(LazyTensor(x), minlength), counts(x, minlength))
    assert_same(LazyTensor(x[:0].long()).bincount(minlength=3), x[:0].long().bincount(minlength=3))


@pytest.mark.parametrize("right", [False, True])
def test_bucketize_on_edges_and_at_nan(target, right):
    x, y = sides(n=9)
    x[:3] = torch.tensor([NAN, INF, -INF])
    for edges in (torch.tensor([0, 0.5, 0.5, 1, 2.25, 3, INF]), torch.tensor([0.5, 1, 2, 3, NAN])):
        expected = torch.bucketize(x[:, None] - y, edges, right=right)
        assert_same(torch.bucketize(LazyTensor(x)[:, None] - y, edges, right=right), expected)


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 33])
def test_searchsorted(length):
    rows, values = torch.randint(20, (3, length)), torch.randint(-1, 21, (3, 11)) / 2
    ordered, sorter = rows.sort()
    for search in (
        lambda wrap: torch.searchsorted(wrap(ordered), values, side="right"),
        lambda wrap: torch.searchsorted(rows, wrap(values), sorter=sorter, out_int32=True),
        lambda wrap: torch.searchsorted(wrap(ordered[0]), 4.5),
        lambda wrap: torch.bucketize(wrap(values.half()), boundaries=ordered[1]),
    ):
        assert_same(search(LazyTensor), search(lambda x: x))


def test_index_add_has_two_orders_of_gradients(target):
    def add(wrap, table, x, y):
        d = gaps(wrap(x), y).flatten()
        return table.index_add(0, (d * 5).long(), d.sin(), alpha=3)

    same_with_gradients(add, torch.rand(20).double(), *sides(torch.float64, 20, 33), order=2)


FORMS = {
    "columns": lambda t, k, d: t.index_add(0, k.view(-1), (d[..., None] * torch.arange(6)).reshape(-1, 6)),
    "last axis": lambda t, k, d: t.index_add(-1, k.view(-1).int(), d.view(1, -1).expand(5, -1)),
    "by rows": lambda t, k, d: t.scatter_add(1, k, d),
    "by columns": lambda t, k, d: t.scatter_add(0, k.T[:, :4], d.T),
    "expanded": lambda t, k, d: t.scatter_add(
        0, k.view(-1, 1).expand(-1, 2), torch.stack([d.flatten()] * 2, 1)
    ),
    "two indices": lambda t, k, d: t.index_put((k - 3, torch.arange(70) % 6), d, accumulate=True),
    "whole rows": lambda t, k, d: t.index_put((k.flatten(),), d.view(-1, 1), True),
    "one value": lambda t, k, d: t.index_put((k, k), t[0, 0] * 2, accumulate=True),
    "in place": lambda t, k, d: (t * 2).scatter_add_(1, k, d).index_put_((k, k), d, accumulate=True),
    "in place, on a view": lambda t, k, d: (t * 2)[1].scatter_reduce_(0, k.flatten(), d.flatten(), "amax"),
    "index_reduce": lambda t, k, d: t[0].index_reduce(
        0, k.flatten(), d.flatten(), "mean", include_self=False
    ),
    "nothing": lambda t, k, d: t.scatter_add(1, k[:0], d),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_scatters(form):
    def scatter(wrap, table, x, y):
        d = gaps(wrap(x), y)
        return FORMS[form](table, d.long(), d.cos())

    if form == "by columns":  # torch has no gradient for a source that is larger than the index
        tensors = torch.rand(5, 6).double(), *sides(torch.float64, 5)
        assert_accurate(scatter(LazyTensor, *tensors), scatter(lambda x: x, *tensors), torch.float64)
    elif form == "nothing":
        assert_same(scatter(LazyTensor, table := torch.rand(5, 6), *sides(n=5)), table)
    else:
        same_with_gradients(scatter, torch.rand(5, 6).double(), *sides(torch.float64, 5))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce_with_ties_zeros_and_empty_places(reduce, include_self):
    x, y = torch.tensor([0, 0.5, 1.25, 2]).double(), torch.tensor([0.5, 0.75, 3.5, 1, 2.5, 0.25]).double()
    table = torch.tensor([-1.0, 0.5, 4, -0.25, 1.5, 0, 7, 2, -3]).double()

    def scatter(wrap, table, x, y):
        d = (wrap(x)[:, None] - y).flatten()
        return table.scatter_reduce(0, (d.abs() * 2).long(), d, reduce, include_self=include_self)

    same_with_gradients(scatter, table, x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8])
def test_extremes_of_any_values(target, dtype):
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    odd = [NAN, INF, -INF, limits.tiny / 4] if dtype.is_floating_point else [2, -2, 64, -64]
    values = torch.tensor([limits.min, limits.max, 0, -1, 1, *odd], dtype=dtype)
    pairs, index = torch.cartesian_prod(values, values).flatten(), torch.arange(162) // 2
    for reduce in ("amax", "amin"):
        table = torch.ones(83, dtype=dtype)
        expected = table.scatter_reduce(0, index, pairs, reduce, include_self=False)
        assert_same(LazyTensor(table).scatter_reduce(0, index, pairs, reduce, include_self=False), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool, torch.bfloat16])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_reduce_in_other_dtypes(reduce, dtype):
    index, table = torch.randint(6, (30,)), torch.randint(3, (7,)).to(dtype)
    source = torch.randint(-9, 10, (30,)).to(dtype)
    if (reduce, dtype) == ("mean", torch.bool):
        with pytest.raises(NotImplementedError, match="bools have no mean"):
            LazyTensor(table).scatter_reduce(0, index, source, reduce)
        return
    wide = torch.float64 if dtype.is_floating_point else dtype
    expected = table.to(wide).scatter_reduce(0, index, source.to(wide), reduce).to(dtype)
    assert_same(LazyTensor(table).scatter_reduce(0, index, source, reduce), expected)


FLATTENED = {
    "maps": lambda d: (d.flatten() * 2).sin() + d.view(-1),
    "twice": lambda d: (d.view(-1, 1) + 1).exp().view(1, -1, 1).flatten(),
    "a norm": lambda d: torch.stack([d, d * 2], -1).reshape(-1, 2).norm(dim=1, **_lazily(d)),
    "an extreme": lambda d: torch.stack([d.flatten(), 2 - d.flatten()]).amax(0, **_lazily(d)),
    "a table": lambda d: torch.index_select(torch.arange(4.0), 0, d.flatten().long()) * d.flatten(),
    "repeats": lambda d: torch.repeat_interleave(d[:, 0], 70) * d[0].repeat(9),
    "stored weights": lambda d: d.flatten() * torch.arange(630),
}


def _lazily(value):
    return {"lazy": True} if isinstance(value, LazyTensor) else {}


@pytest.mark.parametrize("name", FLATTENED)
def test_flattening_is_undone_in_both_passes(name):
    x, y = sides(torch.float64, 9)

    def scatter(wrap, x, y, **lazy):
        d = gaps(wrap(x), y)
        return wrap(x.new_zeros(4)).index_add(0, d.flatten().long(), FLATTENED[name](d).double(), **lazy)

    same_with_gradients(scatter, x, y)
    formulas = scatter(LazyTensor, x.requires_grad_(), y, lazy=True).explain(backward=True)
    assert "quotient" not in formulas and "fmod" not in formulas and "%" not in formulas


@without_interpreter
@pytest.mark.parametrize("wrong", [-1, 4])
def test_an_index_out_of_range_is_reported(target, wrong):
    index = LazyTensor(torch.tensor([0, wrong]))[:, None] * torch.arange(2)
    with pytest.raises(IndexError, match=f"index {wrong} is out of range for dimension 0 with size 4"):
        torch.zeros(4).index_add(0, index.flatten(), torch.ones(4))
    with pytest.raises(RuntimeError, match=r"index (-5|20) is out of range"):
        torch.zeros(4).index_put((index * 5,), torch.ones(()), accumulate=True)
    with lazyops.options(check_bounds=False):
        assert torch.zeros(4).index_add(0, index.flatten(), torch.ones(4)).sum() == 4


MISTAKES = {
    "bins must be positive": lambda x, k: x.histc(0),
    "must not end before": lambda x, k: x.histc(3, 2, 1),
    r"\[0, inf\] is not finite": lambda x, k: x.histc(3, 0, INF),
    r"\[nan, nan\] is not finite": lambda x, k: (x - 9).log().histogram(3),
    "needs floats": lambda x, k: k.histc(3),
    "one floating dtype": lambda x, k: x.histogram(torch.tensor([0, 1])),
    "two or more": lambda x, k: x.histogram(torch.tensor([0.0])),
    "as many as the input": lambda x, k: x.histogram(3, weight=x[1:]),
    "needs integers": lambda x, k: x.bincount(),
    "needs a vector": lambda x, k: k[None].bincount(),
    "least is -1": lambda x, k: (k - 1).bincount(),
    "minlength": lambda x, k: k.bincount(minlength=-1),
    "boundaries must be a vector": lambda x, k: torch.bucketize(x, x[None]),
    "only in the last dimension": lambda x, k: torch.searchsorted(x[None], x),
    "agree with right": lambda x, k: torch.searchsorted(x, x, side="left", right=True),
    "sorter must be int64": lambda x, k: torch.searchsorted(x, x, sorter=k.int()),
    "int32 or int64": lambda x, k: x.index_add(0, x, x),
    "one dtype": lambda x, k: x.scatter_add(0, k, x.double()),
    "index must be a vector": lambda x, k: x.index_add(0, k[None], x),
    r"must have shape \(4,\)": lambda x, k: x.index_add(0, k, x[1:]),
    "no larger": lambda x, k: x.scatter_add(0, k, x[1:]),
    "is empty": lambda x, k: x[:0].scatter_add(0, k, x),
    "reduce must be one of": lambda x, k: x.scatter_reduce(0, k, x, "add"),
    "too many": lambda x, k: x.index_put((k, k), x, True),
    "broadcast": lambda x, k: x.index_put((k,), x[1:], True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_raise_as_in_torch(message):
    tensors = torch.arange(4.0), torch.arange(4)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        MISTAKES[message](*tensors)
    with pytest.raises(expected.type, match=message):
        MISTAKES[message](*map(LazyTensor, tensors))


def test_vmap_gives_each_cloud_its_histogram():
    x = torch.randint(64, (3, 20)) / 16
    found = torch.func.vmap(lambda x: gaps(LazyTensor(x), x).histc(7, 0, 3))(x)
    assert_same(found, torch.stack([gaps(each, each).histc(7, 0, 3) for each in x]))
