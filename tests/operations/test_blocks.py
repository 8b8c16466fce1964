"""Block masks give what the dense mask gives, and reductions skip what they leave out."""

import math
import random

import numpy as np
import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.ir import ranges
from lazyops._expansion import blocks
from lazyops.keops import _ranges
from tests import thresholds
from tests.oracle import assert_accurate, assert_same

INF = math.inf
ROWS, COLUMNS = [0, 33, 33, 40, 75], [0, 5, 30, 30, 61, 70]
KEEP = [[1, 1, 0, 0, 1], [1, 1, 1, 1, 1], [0, 0, 1, 0, 0], [0, 1, 1, 1, 0]]


def dense_mask(rows, columns, keep):
    numbers = [torch.repeat_interleave(torch.tensor(offsets).diff()) for offsets in (rows, columns)]
    return keep[numbers[0][:, None], numbers[1]]


def masks(rows=ROWS, columns=COLUMNS, keep=KEEP):
    keep = torch.as_tensor(keep).bool()
    return lazyops.block_mask(torch.tensor(rows), torch.tensor(columns), keep), dense_mask(
        rows, columns, keep
    )


def distances(x, y):
    if isinstance(x, LazyTensor):
        return x[..., :, None, :].sqdist(y[..., None, :, :])
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def first(values):
    return values if isinstance(values, torch.Tensor) else values[0]


FORMULAS = {
    "sum": lambda m, x, y, v: (-distances(x, y)).exp().where(m, 0) @ v,
    "times-mask": lambda m, x, y, v: (m * (-distances(x, y)).exp() * v[:, 0]).sum(0),
    "total": lambda m, x, y, v: distances(x, y).where(m, 0).sum(),
    "logsumexp": lambda m, x, y, v: (v[:, 0] - distances(x, y)).masked_fill(~m, -INF).logsumexp(1),
    "min": lambda m, x, y, v: first(distances(x, y).where(m, INF).min(1)),
    "amax": lambda m, x, y, v: distances(x, y).where(m, -INF).amax(0),
    "prod": lambda m, x, y, v: (1 + distances(x, y) / 100).where(m, 1).prod(1),
    "softmax": lambda m, x, y, v: (-distances(x, y)).where(m, -INF).softmax(0).T @ x,
    "singular": lambda m, x, y, v: (distances(x, y) + 1).rsqrt().where(m & (distances(x, y) < 5), 0).sum(1),
}


def compare(formula, mask, dense, *tensors):
    exact = [each.double().requires_grad_() for each in tensors]
    leaves = [each.clone().requires_grad_() for each in tensors]
    actual, expected = formula(mask, *map(LazyTensor, leaves)), formula(dense, *exact)
    assert_accurate(actual, expected, tensors[0].dtype)
    seed = torch.rand_like(actual)
    found = torch.autograd.grad(actual, leaves, seed, allow_unused=True)
    wanted = torch.autograd.grad(expected, exact, seed.double(), allow_unused=True)
    for ours, theirs in zip(found, wanted, strict=True):
        if theirs is not None:
            assert_accurate(ours, theirs, tensors[0].dtype)


def points(dimensions=3, columns=2):
    scale = dimensions**-0.5
    return torch.randn(75, dimensions) * scale, torch.randn(70, dimensions) * scale, torch.rand(70, columns)


@pytest.mark.parametrize("name", FORMULAS)
def test_reductions_and_their_gradients(target, name):
    compare(FORMULAS[name], *masks(), *points())


@pytest.mark.parametrize("name", ["sum", "logsumexp"])
def test_long_vectors(target, name):
    compare(FORMULAS[name], *masks(), *points(20, 18))


@pytest.mark.parametrize("name", ["sum", "logsumexp", "min"])
def test_split_loops_and_packed_terms(target, low_thresholds, name):
    compare(FORMULAS[name], *masks(), *points())


def test_a_band_of_single_rows(target):
    position = torch.arange(75)
    keep = (position[:, None] - torch.arange(70)).abs() < 9
    compare(FORMULAS["logsumexp"], *masks(list(range(76)), list(range(71)), keep), *points())


def test_batches_share_the_mask(target):
    x, y, v = torch.randn(2, 75, 3), torch.randn(2, 70, 3), torch.rand(70, 2)
    compare(FORMULAS["sum"], *masks(), x, y, v)


def test_second_gradients_and_vmap(any_backend):
    (mask, dense), (x, y, v) = masks(), (each.double() for each in points())

    def energy(x, mask, wrap):
        return FORMULAS["logsumexp"](mask, *map(wrap, (x, y, v))).clamp(min=-50).square().sum()

    def curvature(*args):
        return torch.func.grad(lambda x: torch.func.grad(energy)(x, *args).square().sum())

    batch = torch.stack([x, x + 1])
    actual = torch.func.vmap(curvature(mask, LazyTensor))(batch)
    expected = torch.func.vmap(curvature(dense, lambda tensor: tensor))(batch)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert actual[:, :33].isfinite().all()


def test_ties_and_empty_rows_follow_the_dense_mask(target, low_thresholds):
    mask, dense = masks()
    keys = torch.randint(3, (75, 70)).float()
    for dim in (0, 1):
        assert_same(LazyTensor(keys).where(mask, INF).argmin(dim), keys.where(dense, INF).argmin(dim))
    assert_same(((LazyTensor(keys) > 1) & mask).any(1), ((keys > 1) & dense).any(1))
    assert_same(((LazyTensor(keys) < 2) | ~mask).all(1), ((keys < 2) | ~dense).all(1))
    assert_same(((LazyTensor(keys) > 5) & mask).argmax(1), torch.zeros(75, dtype=torch.int64))
    assert_same(mask.sum(1), dense.sum(1))


@pytest.mark.parametrize(("k", "dim", "largest"), [(3, 1, False), (45, 1, True), (40, 0, False)])
def test_topk_fills_short_rows_as_the_dense_mask_does(target, k, dim, largest):
    thresholds.force(blocks.Limits, list_bytes=64)  # so that a GPU lists only the first
    mask, dense = masks()
    keys, fill = torch.randint(9, (75, 70)).float(), -INF if largest else INF
    keys[0, 7] = math.nan
    expected = keys.where(dense, fill).sort(dim=dim, descending=largest, stable=True)
    actual = LazyTensor(keys).where(mask, fill).topk(k, dim, largest)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs.narrow(dim, 0, k))


def assert_ranked(keys, exact, mask, dense, k, largest):
    fill = -INF if largest else INF
    actual = keys.where(mask, fill).topk(k, -1, largest, lazy=True)
    assert "ranking" in actual.indices.explain()
    expected = exact.double().where(dense, fill).cpu().sort(descending=largest, stable=True)
    assert_same(actual.values.materialize().cpu(), expected.values[..., :k].to(exact.dtype))
    assert_same(actual.indices.materialize().cpu(), expected.indices[..., :k])


@pytest.mark.parametrize(("largest", "dtype"), [(False, torch.float32), (True, torch.float64)])
def test_lists_rank_infinities_and_nan_among_the_columns_that_are_left_out(triton_target, largest, dtype):
    """The second block of rows leaves out two columns, and the third all."""
    mask, dense = masks([0, 9, 20, 24], [0, 2, 5, 7, 35], [[0, 1, 0, 1], [1, 1, 0, 1], [0, 0, 0, 0]])
    keys = torch.tensor([-INF, INF, math.nan, 0, -2.5], dtype=dtype)[torch.randint(5, (24, 35))]
    keys[::4], keys[1::4, :30], keys[2::4, 3:] = math.nan, INF, -INF
    assert_ranked(LazyTensor(keys), keys, mask, dense, 6, largest)


def test_lists_of_neighbours_among_long_vectors(triton_target):
    """Their coordinates are small integers, so distances are exact and tie."""
    mask, dense = masks([0, 35], [0, 3, 20, 45], [[1, 0, 1]])
    x, y = torch.randint(2, (35, 19)).float(), torch.randint(2, (45, 19)).float()
    assert_ranked(distances(LazyTensor(x), LazyTensor(y)), distances(x, y), mask, dense, 2, largest=False)


@pytest.mark.parametrize("seed", range(16))
def test_random_masks_give_what_dense_ones_give(any_backend, seed):
    """Small integers are exact and tie, and some terms inside the mask equal the value outside it."""
    rng = random.Random(seed)
    rows, columns = ([0, *sorted(rng.choices(range(50), k=rng.randrange(9))), 50] for _ in range(2))
    mask, dense = masks(rows, columns, torch.rand(len(rows) - 1, len(columns) - 1) < rng.random())
    counts, dim, k = torch.randint(4, (2, 50, 50)), rng.choice([1, 2]), rng.choice([1, 7, 30, 50])
    keys = torch.tensor([0, INF, INF, math.nan])[counts]
    expected = keys.where(dense, INF).sort(dim=dim, stable=True).indices.narrow(dim, 0, k)
    assert_same(LazyTensor(keys).where(mask, INF).topk(k, dim, largest=False).indices, expected)
    formula = [
        lambda m, x: (x.to(torch.uint8) * m).argmax(dim),
        lambda m, x: (x * m * ~m.to(torch.int64)).sum(dim),
        lambda m, x: (x * m * (-m.to(torch.uint8) > m.to(torch.uint8))).sum(dim),
        lambda m, x: x.masked_fill(m == 0, 1).masked_fill(x > 1, 1).prod(dim),
    ][seed % 4]
    assert_same(formula(mask, LazyTensor(counts)), formula(dense, counts))


def test_neighbours_in_batches_with_their_gradient(target):
    def nearest(mask, x, y, v):
        return distances(x, y).where(mask, INF).topk(4, -1, largest=False).values[:, :33]

    compare(nearest, *masks(), torch.randn(2, 75, 3), torch.randn(70, 3), torch.rand(1))


def test_what_is_left_out_cannot_spoil_a_gradient(target):
    x = torch.randn(40, 2, requires_grad=True)
    others = lazyops.block_mask(torch.arange(41), keep=~torch.eye(40, dtype=torch.bool))
    energy = distances(LazyTensor(x), LazyTensor(x)).rsqrt().where(others, 0).sum()
    exact = x.detach().double().requires_grad_()
    expected = 2 * torch.pdist(exact).reciprocal().sum()
    assert_accurate(*torch.autograd.grad(energy, x), *torch.autograd.grad(expected, exact), torch.float32)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, d, a: d.sqrt().where(m, INF).min(1),
        lambda m, d, a: d.sqrt().masked_fill(m == 0, INF).amin(1),
        lambda m, d, a: (d * a).masked_fill(~m, INF).topk(7, 1, largest=False).values,
        lambda m, d, a: (a * (-d).exp()).where(m & (d < 9), 0).sum(1),
        lambda m, d, a: ((-d).exp() * m * a).sum(1),
        lambda m, d, a: (-d / a).where(m, -INF).logsumexp(1),
        lambda m, d, a: (-d).where(m, -INF).softmax(1) @ torch.arange(40.0),
    ],
    ids=["min", "amin", "topk", "factor", "times mask", "logsumexp", "softmax"],
)
def test_nan_in_empty_rows_and_columns_reaches_no_gradient(target, formula):
    """Rows from 20 on and the first five columns meet nothing, and the rows from 10 on meet five columns."""
    mask, _ = masks([0, 10, 20, 30], [0, 5, 10, 40], [[0, 1, 1], [0, 1, 0], [0, 0, 0]])
    clean = torch.randn(30, 2), torch.randn(40, 2), torch.rand(30, 1) + 1
    x, y, a = (each.clone() for each in clean)
    x[20:] = y[:5] = a[20:] = math.nan

    def gradients(*tensors):
        x, y, a = leaves = [each.requires_grad_() for each in tensors]
        result = formula(mask, distances(LazyTensor(x), LazyTensor(y)), LazyTensor(a))
        return torch.autograd.grad(result, leaves, torch.ones_like(result), materialize_grads=True)

    actual = gradients(x, y, a)
    torch.testing.assert_close(actual, gradients(*clean))
    assert actual[0][:20].all() and not actual[0][20:].any() and not actual[1][:5].any()


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "amax"])
def test_no_loop_visits_every_pair(programs, name):
    mask = lazyops.block_mask(torch.arange(0, 100_001, 100))
    leaves = [torch.zeros(100_000, width, requires_grad=True) for width in (3, 3, 2)]
    result = FORMULAS[name](mask, *map(LazyTensor, leaves))
    result.backward(torch.zeros_like(result))
    folds = [
        x for program in programs for task in program.tasks for x in task.nodes() if isinstance(x, ir.Fold)
    ]
    on_pairs = [x for x in folds if x.var.extent == 100_000 and x.var.extent in {v.extent for v in x.free}]
    assert on_pairs and all(ranges.sparsity_of(fold.span) for fold in on_pairs)


def test_explain_tells_that_blocks_are_skipped():
    mask, _ = masks()
    keys = LazyTensor(torch.zeros(75, 70))
    assert "block mask" in keys.where(mask, 0).sum(1, lazy=True).explain()
    assert "block mask" not in keys.where(mask, 2).sum(1, lazy=True).explain()


def test_other_spellings_and_later_fillings_skip_blocks_too():
    (mask, _), keys = masks(), LazyTensor(torch.zeros(75, 70))
    assert "block mask" in keys.masked_fill(mask == 0, -INF).logsumexp(1, lazy=True).explain()
    assert "block mask" in keys.where(mask * (keys < 1), 0).sum(1, lazy=True).explain()
    assert "block mask" in (keys.where(mask, INF) + 1).masked_fill(keys > 1, INF).min(1, lazy=True).explain()


def test_other_tables_keep_the_signature_and_similar_ones_the_kernels(empty_cache):
    x = LazyTensor(torch.rand(200, 1)) * LazyTensor(torch.rand(200))
    sums = [x.where(lazyops.block_mask([0, cut, 200]), 0).sum(1, lazy=True) for cut in (95, 97, 3)]
    assert len({each.signature() for each in sums}) == 1
    sums[0].materialize()
    compiles = lazyops.cache_info().compiles
    sums[1].materialize()
    assert lazyops.cache_info().compiles == compiles


def test_offsets_are_copied_and_work_under_fuse(any_backend):
    offsets = torch.tensor([0, 20, 50])
    mask, x = lazyops.block_mask(offsets), torch.rand(50)
    expected = torch.cat([x[:20].sum().expand(20), x[20:].sum().expand(30)])

    @lazyops.fuse
    def totals(x, offsets):
        return lazyops.where(lazyops.block_mask(offsets), x, 0).sum(1)

    for _ in range(3):
        torch.testing.assert_close(totals(x, offsets), expected)
    offsets[1] = 50
    torch.testing.assert_close(totals(x, offsets), x.sum().expand(50))
    torch.testing.assert_close(lazyops.where(mask, x, 0).sum(1), expected)


def test_a_sparse_table_of_blocks(any_backend):
    keep = torch.tensor(KEEP).bool()
    assert_same(lazyops.block_mask(ROWS, COLUMNS, keep.to_sparse()), dense_mask(ROWS, COLUMNS, keep))


@pytest.mark.parametrize("seed", range(12))
def test_random_ranges_are_their_union(any_backend, seed):
    """Groups in any order and with gaps, and ranges that overlap, are empty or belong to no group."""
    rng = random.Random(seed)
    shape = rng.choice([1, 9, 40]), rng.choice([1, 12, 50])
    cuts = sorted(rng.choices(range(shape[0] + 1), k=2 * rng.randrange(6)))
    groups = list(zip(cuts[::2], cuts[1::2], strict=True))
    rng.shuffle(groups)
    dense, ends, listed = torch.zeros(shape, dtype=torch.bool), [], []
    for start, stop in groups:
        for _ in range(rng.randrange(7)):
            listed.append(sorted(rng.choices(range(shape[1] + 1), k=2)))
            dense[start:stop, slice(*listed[-1])] = True
        ends.append(len(listed))
    triple = [torch.tensor(each, dtype=torch.int32) for each in (groups, ends, [*listed, [0, shape[1]]])]
    mask = LazyTensor._wrap(_ranges.mask([*triple, [], [], []], shape, torch.device("cpu"), axis=1))
    keys = torch.rand(shape)
    assert_same(mask, dense)
    assert_same(mask[1::2, -1], dense[1::2, -1])
    assert_same(LazyTensor(keys).where(mask, -INF).max(1), keys.where(dense, -INF).amax(1))
    expected = keys.where(dense, INF).sort(stable=True).indices[:, :5]
    assert_same(LazyTensor(keys).where(mask, INF).topk(min(5, shape[1]), largest=False).indices, expected)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, [[0, 2], [2, 7]], r"ranges_i\[1\] = \[2, 7\] is no range within the 6 points"),
        (0, [[0, 3], [2, 6]], r"ranges_i\[1\] = \[2, 6\] overlaps"),
        (0, [0, 2, 6], r"ranges_i must have a start and an end .* \(3,\)"),
        (1, [1, 3], r"slices_i\[1\] = 3 decreases, or points past the 2 rows"),
        (1, [2, 1], r"slices_i\[1\] = 1 decreases"),
        (1, [2], r"slices_i must have one entry for each of the 2 rows"),
        (2, [[-1, 1], [1, 4]], r"redranges_j\[0\] = \[-1, 1\] is no range within the 4 points"),
        (2, [[0.0, 1], [1, 4]], r"redranges_j must hold integers"),
        (5, [[0, 2], [2, 2**40]], r"redranges_i\[1\]"),
        (5, [[2, 0], [2, 6]], r"redranges_i\[0\]"),
    ],
)
def test_bad_ranges_are_named(position, value, message):
    arrays = [[[0, 2], [2, 6]], [1, 2], [[0, 1], [1, 4]], [[0, 1], [1, 4]], [1, 2], [[0, 2], [2, 6]]]
    arrays[position] = value
    with pytest.raises((ValueError, TypeError), match=message):
        _ranges.mask(list(map(torch.tensor, arrays)), (6, 4), torch.device("cpu"), axis=1)


@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_checked_ranges_are_reused_until_they_change(target, array):
    arrays = [array(each) for each in 2 * ([[0, 3]], [1], [[0, 2]])]

    def mask():
        return _ranges.mask(arrays, (3, 3), torch.empty(0).device, axis=1)

    assert mask().operands[1].data is mask().operands[1].data
    arrays[2][0, 1] = 1
    assert LazyTensor._wrap(mask()).sum(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 3],), "start with 0"),
        (([0, 3, 2],), "entry 2 of 3 is 2"),
        (([],), r"a vector that starts with 0, not \(0,\)"),
        (([0.0, 2.0],), "must hold integers"),
        (([0, 2], [0, 1, 2]), "1 segments and the columns 2"),
        (([0, 2], None, [[True, False]]), r"keep has shape \(1, 2\), but the segments number \(1, 1\)"),
        (([0, 2], None, [[1]]), "keep must be bool"),
    ],
)
def test_bad_offsets_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lazyops.block_mask(*arguments)
