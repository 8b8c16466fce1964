"""`associative_scan` against a loop over float64 slices."""

from collections import namedtuple

import pytest
import torch

import lazyops
from lazyops import LazyTensor, associative_scan
from tests.gradients.test_gradients import gradients
from tests.operations.test_scans import PATHS
from tests.oracle import assert_accurate, assert_same, kernels, widened


def by_loop(combine, xs, dim, reverse=False):
    is_lone = isinstance(xs, torch.Tensor)
    slices = list(zip(*(x.unbind(dim) for x in ([xs] if is_lone else xs)), strict=True))
    states = []
    for each in slices[:: -1 if reverse else 1]:
        states.append(
            each
            if not states
            else (combine(states[-1][0], each[0]),)
            if is_lone
            else combine(states[-1], each)
        )
    results = tuple(torch.stack(column, dim) for column in zip(*states[:: -1 if reverse else 1], strict=True))
    return results[0] if is_lone else results


def check(combine, tensors, dim, reverse=False, lazy=False):
    """Values, and the gradients of all float results together."""
    floats = [x for x in tensors if x.is_floating_point()]

    def run(scan, *leaves):
        given = iter(leaves)
        xs = tuple(next(given) if x.is_floating_point() else x for x in tensors)
        results = scan(combine, xs if xs[1:] else xs[0], dim, reverse)
        return results if xs[1:] else (results,)

    def ours(*arguments):
        results = associative_scan(*arguments, lazy=lazy)
        return (
            tuple(x.materialize() for x in results)
            if lazy and tensors[1:]
            else results.materialize()
            if lazy
            else results
        )

    for actual, exact, x in zip(
        run(ours, *floats), run(by_loop, *map(widened, floats)), tensors, strict=True
    ):
        assert_accurate(actual, exact, x.dtype)
    if floats:
        weights = torch.randint(1, 9, (sum(x.numel() for x in floats),)) / 4

        def joined(scan):
            return lambda *leaves: torch.cat(
                [x.flatten() for x in run(scan, *leaves) if x.is_floating_point()]
            )

        pairs = (
            gradients(joined(ours), floats, weights),
            gradients(joined(by_loop), map(widened, floats), weights),
        )
        for actual, exact, x in zip(*pairs, floats, strict=True):
            assert_accurate(actual, exact, x.dtype)


def affine(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def segmented_sum(first, second):
    return first[0] | second[0], torch.where(second[0], second[1], first[1] + second[1])


def near_identity(*shape):
    return torch.eye(shape[-1]) + torch.randn(shape) / 10


@pytest.mark.parametrize("path", PATHS)
def test_a_linear_recurrence_on_each_path(target, short_scans, path):
    shape, dim = PATHS[path]
    check(affine, [1 - torch.rand(shape) / 100, torch.randn(shape)], dim, reverse=len(path) % 2 == 0)


CASES = {
    "a function of torch": (torch.logaddexp, lambda: [torch.randn(3, 20)], 1),
    "a flag beside a value": (segmented_sum, lambda: [torch.rand(40) < 0.2, torch.randn(40)], 0),
    "a shared gate": (affine, lambda: [torch.rand(2, 9, 1), torch.randn(2, 9, 5)], 1),
    "unequal ranks": (
        lambda a, b: (a[0] * b[0], b[0][..., None] * a[1] + b[1]),
        lambda: [torch.rand(9, 30), torch.randn(9, 30, 2)],
        0,
    ),
    "halves": (affine, lambda: [torch.rand(30).half(), torch.rand(30).half()], -1),
    "bytes that wrap": (lambda a, b: a + b, lambda: [torch.randint(0, 255, (50,), dtype=torch.uint8)], 0),
    "the first": (lambda a, b: a, lambda: [torch.randn(20)], 0),
    "the last that is set": (
        lambda a, b: torch.where(b > 0.5, b, a),
        lambda: [torch.rand(40).round() * (1 + torch.rand(40))],
        0,
    ),
    "2x2 matrices": (lambda a, b: b @ a, lambda: [near_identity(3, 21, 2, 2)], 1),
    "maps of the plane": (
        lambda a, b: (b[0] @ a[0], torch.einsum("ij,j->i", b[0], a[1]) + b[1]),
        lambda: [near_identity(12, 2, 2), torch.randn(12, 2)],
        0,
    ),
    "complex products": (
        lambda a, b: torch.stack([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]),
        lambda: [torch.randn(2, 11)],
        1,
    ),
    "a hidden Markov model": (
        lambda a, b: (a[:, :, None] + b).logsumexp(1),
        lambda: [torch.randn(13, 2, 2)],
        0,
    ),
    "6x6 matrices": (lambda a, b: a @ b, lambda: [near_identity(2, 7, 6, 6)], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_combine_functions(target, name):
    combine, make, dim = CASES[name]
    check(combine, make(), dim, reverse=len(name) % 2 == 0)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 12])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_large_state_at_short_lengths(length, lazy):
    check(torch.matmul, [near_identity(length, 5, 5)], 0, reverse=length == 5, lazy=lazy)


def test_small_states_take_one_pass(triton_target):
    a, b = torch.empty(20, 300), torch.empty(20, 300)
    assert kernels(
        associative_scan(affine, (LazyTensor(a).sigmoid(), b), 1, reverse=True, lazy=True)[1] * 2
    ) == ["scan"]
    assert kernels(associative_scan(torch.matmul, torch.empty(300, 3, 3), 0, lazy=True)) == [
        "scan",
        "elementwise",
    ]


@pytest.mark.parametrize("reduce", [lambda x: x.max(1).values, lambda x: x.amax(1)])
def test_ties_inside_a_combine_function(reduce):
    check(lambda a, b: reduce(a[:, :, None] + b), [torch.randint(0, 2, (5, 3, 3)).float()], 0)


def test_a_nan_gradient_stays_in_its_segment(target):
    x, flags = torch.tensor([1.0, 1, -1, 1]), torch.tensor([False, False, True, False])

    def gradient(scan, x):
        return gradients(lambda x: scan(segmented_sum, (flags, x), 0)[1].sqrt(), [x])[0]

    assert_accurate(gradient(associative_scan, x), gradient(by_loop, x.double()), x.dtype)


@pytest.mark.parametrize("size", [2, 20])
def test_autocast_leaves_a_combine_function_alone(target, size):
    x = near_identity(4, size, size)
    with torch.autocast(x.device.type):
        products = associative_scan(lambda a, b: b @ a, x, 0)
    assert_accurate(products, by_loop(lambda a, b: b @ a, x.double(), 0), x.dtype)


def test_inside_torch_compile():
    def model(scan, x):
        return scan(lambda a, b: a + b + x[0] * a * b, x / 3, 0)

    x = torch.rand(6, 3)
    (ours,) = gradients(torch.compile(lambda x: model(associative_scan, x), backend="aot_eager"), [x])
    assert_accurate(ours, gradients(lambda x: model(by_loop, x), [x.double()])[0], x.dtype)


def test_a_slow_decay_stays_accurate(target):
    length = 100_000
    a, b = torch.full((length,), 1 - 2**-15 - 2**-24), torch.ones(length)
    exact = (1 - a.double() ** torch.arange(1, length + 1)) / (1 - a.double())
    assert_accurate(associative_scan(affine, (a, b), 0)[1], exact, torch.float32)


def test_numbers_and_tensors_in_a_closure(target, empty_cache):
    x = torch.rand(15, 4) / 4

    def scan(run, x, c):
        return run(lambda a, b: a + b - c * a * b, x, 0)

    for c in (0.5, 0.25, 0.75):
        assert_accurate(scan(associative_scan, x, c), scan(by_loop, x.double(), c), x.dtype)
    assert lazyops.cache_info().compiles == 1
    c = torch.rand(4)
    ours = gradients(lambda x, c: scan(associative_scan, x, c), [x, c])
    for actual, exact in zip(
        ours, gradients(lambda x, c: scan(by_loop, x, c), [x.double(), c.double()]), strict=True
    ):
        assert_accurate(actual, exact, x.dtype)


def test_a_remembered_function_is_not_stale():
    x, scale = torch.ones(3), 2.0

    def combine(a, b):
        return a + b + scale

    assert associative_scan(combine, x, 0).tolist() == [1, 4, 7]
    scale = 3.0
    assert associative_scan(combine, x, 0).tolist() == [1, 5, 9]


@pytest.mark.parametrize("name", ["a shared gate", "a hidden Markov model", "complex products"])
def test_second_forward_and_batched_derivatives(name):
    combine, make, dim = CASES[name]
    xs = [x.narrow(dim, 0, 3).double().requires_grad_() for x in make()]

    def function(*xs):
        return associative_scan(combine, xs if xs[1:] else xs[0], dim)

    assert torch.autograd.gradcheck(
        function, xs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, xs, fast_mode=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_over_pairs_that_are_too_many_to_store(target, small_budget, dim):
    def formula(scan, x, y):
        return scan(affine, ((x * y).sigmoid(), x + y), dim)[1].square().sum(1)

    def lazy(x, y):
        return formula(lambda *rest: associative_scan(*rest, lazy=True), LazyTensor(x), LazyTensor(y))

    x, y = torch.randn(37, 1), torch.randn(31)
    assert_accurate(lazy(x, y), formula(by_loop, x.double(), y.double()), x.dtype)
    exact = gradients(lambda x, y: formula(by_loop, x, y), [x.double(), y.double()])
    for actual, expected in zip(gradients(lazy, [x, y]), exact, strict=True):
        assert_accurate(actual, expected, x.dtype)


def test_inside_a_fused_function(target):
    def model(scan, x, y):
        gates = x.sigmoid()
        running = scan(lambda a, b: affine(a, b), (gates, y), 1)[1]
        y.add_(1)
        return (running * y).sum(1)

    x, y = torch.randn(4, 20), torch.randn(4, 20)
    fused = lazyops.fuse(lambda x, y: model(associative_scan, x, y.clone()))
    assert_accurate(fused(x, y), model(by_loop, x.double(), y.double()), x.dtype)
    (exact,) = gradients(
        lambda x: model(lambda f, xs, dim: by_loop(f, (xs[0], xs[1].clone()), dim), x, y.double()),
        [x.double()],
    )
    assert_accurate(gradients(lambda x: fused(x, y), [x])[0], exact, x.dtype)


def test_containers_and_empty_tensors(target):
    pair = namedtuple("pair", "a b")
    result = associative_scan(lambda p, q: pair(p.a + q.a, q.b), pair(torch.ones(3), torch.arange(3)), 0)
    assert_same((result.a, result.b), (torch.tensor([1.0, 2, 3]), torch.arange(3)))
    assert isinstance(associative_scan(lambda p, q: [p[0] + q[0]], [torch.ones(3)], 0), list)
    for shape in ((0, 3), (3, 0)):
        assert associative_scan(torch.add, torch.ones(shape), 0).shape == shape


X = torch.ones(5, 3)


@pytest.mark.parametrize(
    ("combine", "xs", "error", "message"),
    [
        (lambda a, b: (a + b).sum(), X, lazyops.ShapeError, r"keep the shape.*\(3,\) into \(\)"),
        (lambda a, b: (a + b).double(), X, lazyops.DTypeError, r"keep the dtype.*float32 into torch.float64"),
        (lambda a, b: a / b, X.long(), lazyops.DTypeError, r"int64 into torch.float32.*\(3,\)"),
        (lambda a, b: a[0], (X, X), TypeError, r"2 tensors.*returns a tensor"),
        (lambda a, b: (a, b), X, TypeError, r"one tensor.*returns 2 values"),
        (lambda a, b: 1.0, X, TypeError, "must return tensors"),
        (affine, (X, X[1:]), lazyops.ShapeError, r"\(5, 3\) and \(4, 3\) have unequal lengths"),
        (torch.add, X[0, 0], lazyops.ShapeError, "needs a dimension"),
        (
            lambda a, b: a if a.sum() > 0 else b,
            X,
            lazyops.UnsupportedOperationError,
            "combine function applies",
        ),
        (lambda a, b: (a + b).sort().values, X, lazyops.UnsupportedOperationError, "applies sort"),
        (X, torch.add, TypeError, "takes a function"),
    ],
)
def test_errors(combine, xs, error, message):
    with pytest.raises(error, match=message):
        associative_scan(combine, xs, 0)
