"""An expression that has been met before builds no graph, and still means what it says."""

import copy
import pickle
import random

import pytest
import torch
from torch.testing import assert_close

import lazyops
from lazyops import LazyTensor
from lazyops._frontends.lazy_calls import repeating
from lazyops._graph import Node

pytestmark = pytest.mark.usefixtures("any_backend")
WARM = 4


def gauss(x, y, v, width=0.5):
    return (-LazyTensor(x)[:, None].sqdist(y) / width).exp() @ v


def dense_gauss(x, y, v, width=0.5):
    return (-((x[:, None] - y) ** 2).sum(-1) / width).exp() @ v


def data():
    return [torch.randn(shape, dtype=torch.float64) for shape in ((7, 3), (9, 3), (9,))]


@pytest.mark.parametrize(
    "function",
    [
        gauss,
        lambda x, y, v: (LazyTensor(x)[:, None, :] + LazyTensor(y)[None]).max(dim=2, keepdim=True),
        lambda x, y, v: torch.exp(x[:, :1] - LazyTensor(v)).topk(2).indices,
        lambda x, y, v: lazyops.where(lazyops.arange(9) > 3, v, 0.0).cumsum(0),
        lambda x, y, v: (LazyTensor(x) > 0).nonzero(),
        lambda x, y, v: (LazyTensor(x) > 0).nonzero(as_tuple=True)[1],
        lambda x, y, v: torch.sum(LazyTensor(x)[(v > 0).long(), 1:], 0, keepdim=True),
        lambda x, y, v: LazyTensor(x)[(v > 0).long()].sum(1),
        lambda x, y, v: ((t := LazyTensor(x).exp()) / t.shape[0] + len(t)).sum(t.ndim - 1),
    ],
)
def test_a_repeated_expression_builds_no_node(target, function, monkeypatch):
    inputs = data()
    expected, *_ = [function(*inputs) for _ in range(WARM)]
    monkeypatch.setattr(Node, "__init__", lambda *args, **kwargs: pytest.fail("a node was built"))
    assert torch.equal(function(*inputs), expected)


def test_arrays_and_complex_numbers():
    for rate in [0.5] * WARM + [0.0, 2.0]:
        x, _, v = data()
        found = (LazyTensor(x.numpy())[:, :1] * v.numpy() * 1j * rate).exp().sum(1)
        assert_close(found, (x[:, :1] * v * 1j * rate).exp().sum(1))
        with pytest.warns(UserWarning, match="discards the imaginary part"):
            assert_close(LazyTensor(found).double().sum(), found.real.sum())


def test_floats_are_open_and_other_numbers_are_told_apart():
    x, y, v = data()
    for width in (0.5, 0.5, 0.5, 0.5, 0.25, 2, True, 2.0, -0.0, 0.0, float("inf"), 1e300):
        assert_close(gauss(x, y, v, width), dense_gauss(x, y, v, width), equal_nan=True)
    for bound in [0.5] * WARM + [0.25]:  # one object, both open and fixed
        assert_close((LazyTensor(v).clamp(max=0.5) * bound).sum(), (v.clamp(max=0.5) * bound).sum())


def test_tensors_that_were_one_may_be_two():
    (x, _, _), (other, _, _) = data(), data()
    for y in [x] * WARM + [other, x]:
        assert_close(gauss(x, y, x[:, 0]), dense_gauss(x, y, x[:, 0]))


def test_layouts_and_gradients_may_change():
    x, y, v = data()
    for points in [x] * WARM + [x.T.contiguous().T, x.clone().requires_grad_()] * WARM:
        found, expected = gauss(points, y, v), dense_gauss(points, y, v)
        assert_close(found, expected)
        if points.requires_grad:
            assert_close(*(torch.autograd.grad(each.sum(), points) for each in (found, expected)))
            with torch.no_grad():
                assert not gauss(points, y, v).requires_grad


def test_the_default_dtype_counts():
    counts = torch.arange(5)
    try:
        for dtype in [torch.float32] * WARM + [torch.float64]:
            torch.set_default_dtype(dtype)
            assert (LazyTensor(counts) * 0.1).sum().dtype is LazyTensor(counts).exp().sum().dtype is dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_that_has_changed_its_shape_is_found():
    for _ in range(WARM):
        lazy = (LazyTensor(x := torch.ones(2, 3)) + torch.ones(3)).exp()
        lazy.sum(0)
    x.t_()
    with pytest.raises(lazyops.ShapeError, match="when the expression was built"):
        lazy.sum(0)


def test_one_without_a_node_copies_and_pickles():
    x, y, _ = data()
    for _ in range(WARM):
        lazy = LazyTensor(x)[:, None].sqdist(y).sum(1, lazy=True)
    for other in (pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy), copy.copy(lazy), LazyTensor(lazy)):
        assert_close(other.materialize(), ((x[:, None] - y) ** 2).sum((1, 2)))


UNARY = [
    "{}.exp()",
    "-{}",
    "{}.T",
    "{} * c",
    "c - {}",
    "{} / 2",
    "{} ** 2",
    "{}.clamp(min=c)",
    "{}.softmax(k)",
]
UNARY += [
    "torch.sin({})",
    "{}.flip(k)",
    "{}[:, k][:, None].expand(4, 4)",
    "{}.tril(k)",
    "({} > c).to(x.dtype)",
]
BINARY = ["{} + {}", "{} * {}", "{} - {}", "{}.maximum({})"]
UNARY += ["{}[torch.tensor([k, 3, 1, 1])]"]
ENDS = [
    "torch.mean({}, k)",
    "{}.sum(k)",
    "{}.amax(k, keepdim=True)",
    "{} @ y",
    "{}.cumsum(k)",
    "{}.logsumexp(dim=k)",
]


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_that_share_their_starts(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(repeating, "MAX_FORMS", 4096 if seed % 4 else 10)

    def expression(depth):
        if not depth:
            return draw.choice(["a", "b"])
        if draw.random() < 0.6:
            return f"({draw.choice(UNARY).format(expression(depth - 1))})"
        other = draw.choice([expression(depth - 1), "y"])
        return f"({draw.choice(BINARY).format(expression(depth - 1), other)})"

    texts = [draw.choice(ENDS).format(expression(draw.randint(1, 3))) for _ in range(3)]
    for _ in range(40):
        x, y = (each.T if draw.random() < 0.1 else each for each in torch.randn(2, 4, 4, dtype=torch.float64))
        y, text = x if draw.random() < 0.3 else y, draw.choice(texts)
        scope = {
            "torch": torch,
            "x": x,
            "y": y,
            "c": draw.choice([0.5, 0.5, -1.5, 1]),
            "k": draw.choice([0, 0, 1]),
        }
        found = eval(text, {**scope, "a": LazyTensor(x), "b": LazyTensor(y)})
        assert_close(found, eval(text, {**scope, "a": x, "b": y}), msg=text)
