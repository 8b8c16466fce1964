import functools
import math
import time

import numpy as np
import pytest
import sympy
import torch
from sympy import Eq, IndexedBase, Piecewise, Product, Rational, Sum
from sympy.codegen import cfunctions

import lazyops
from lazyops import LazyTensor, from_sympy
from lazyops._codegen.vocabulary import COMPARISONS, ops
from lazyops._graph import elementwise, flatten, leaves, walk
from tests.oracle import assert_same, evaluated

pytestmark = pytest.mark.usefixtures("any_backend")

i, j, k = sympy.symbols("i j k", integer=True)
a, b, n = sympy.symbols("a b n")
X, Y = IndexedBase("x"), IndexedBase("y")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_close(actual, expected):
    torch.testing.assert_close(evaluated(actual), expected, rtol=1e-11, atol=1e-13, equal_nan=True)


def inputs_of(lazy):
    return dict(zip("xyzuvw", (leaf.data for leaf in flatten([lazy._node])[1]), strict=False))


def indices_of(shape):
    return [i, j, k][: sum(size != 1 for size in shape)]


def by_lambdify(expr, tensors, shape):
    """Every element, computed by the Python code that sympy prints."""
    expr = expr.replace(Product, lambda *args: Product(*args).doit())  # sympy prints no code for these
    extras = {"erfinv": lambda value: float(sympy.erfinv(value).evalf(20))}
    function = sympy.lambdify([*sympy.symbols(list(tensors)), *indices_of(shape)], expr, [extras, "math"])
    arrays = [t.numpy().astype(object) if t.ndim else t.item() for t in tensors.values()]
    places = np.ndindex(*(size for size in shape if size != 1))
    return torch.tensor([function(*arrays, *place) for place in places], dtype=torch.float64).reshape(shape)


def by_substitution(expr, tensors, place):
    expr = expr.subs(dict(zip((i, j, k), place, strict=False)))
    for name, tensor in tensors.items():
        symbol = IndexedBase(name) if tensor.ndim else sympy.Symbol(name)
        values = (tensor.long() if tensor.dtype is torch.bool else tensor).tolist()
        expr = expr.subs(symbol, sympy.ImmutableDenseNDimArray(values) if tensor.ndim else values)
    value = expr.doit()
    return float(value if isinstance(value, sympy.Expr) else bool(value))


def check_written(lazy, expected):
    expr, tensors, expected = lazy.to_sympy(), inputs_of(lazy), expected.double()
    assert_close(by_lambdify(expr, tensors, expected.shape), expected)
    last = [size - 1 for size in expected.shape if size != 1]
    assert by_substitution(expr, tensors, last) == pytest.approx(expected.flatten()[-1].item(), abs=1e-11)
    assert lazy._repr_latex_().startswith("$out")
    lengths = {index.name: lazyops.arange(size + 1) for index, size in zip((i, j, k), last, strict=False)}
    again = from_sympy(expr, **tensors, **lengths).materialize().double()
    assert_close(again, expected.squeeze())


# Writing


def test_a_kernel_product_reads_as_written():
    x, y, v = (LazyTensor(randn(*shape)) for shape in [(4, 3), (5, 3), (5,)])
    lazy = (-x[:, None].sqdist(y[None]) / 2.0).exp().matmul(v, lazy=True)
    distance = Sum((X[i, k] - Y[j, k]) ** 2, (k, 0, 2))
    assert lazy.to_sympy() == Sum(sympy.exp(-distance / 2) * IndexedBase("z")[j], (j, 0, 4))


def test_names_follow_the_source():
    lazy = functools.reduce(
        LazyTensor.atan2, [LazyTensor(randn(2)) for _ in range(7)] + [LazyTensor(randn())]
    )
    expected = [IndexedBase(name)[i] for name in ("x", "y", "z", "u", "v", "w", "x6")] + [sympy.Symbol("x7")]
    assert lazy.to_sympy() == functools.reduce(sympy.atan2, expected)


def test_statistics_come_out_as_in_a_textbook():
    x = LazyTensor(randn(4, 5))
    assert x.logsumexp(1, lazy=True).to_sympy() == sympy.log(Sum(sympy.exp(X[i, j]), (j, 0, 4)))
    assert x.softmax(1).to_sympy() == sympy.exp(X[i, j]) / Sum(sympy.exp(X[i, k]), (k, 0, 4))
    assert x.var(1, lazy=True).to_sympy() == Sum((X[i, j] - Sum(X[i, k], (k, 0, 4)) / 5) ** 2, (j, 0, 4)) / 4
    assert x.where(x > 0, 1).to_sympy() == Piecewise((X[i, j], X[i, j] > 0), (1, True))


@pytest.mark.parametrize("op", sorted(ops.OF_FORMULAS.keys() - {"where", "mix_bits", *ops.BITCASTS}))
def test_every_op(op):
    x, y = torch.tensor([[-0.75, 0.5, 0.25, -0.5], [0.5, 0.5, -0.125, -0.875]], dtype=torch.float64)
    if x.dtype not in ops.OF_FORMULAS[op].among:
        x, y = torch.tensor([[-7, 12, 5, -9], [2, 3, 1, 4]])
    elif op in ("log", "log2", "log10", "sqrt", "rsqrt", "norm_root", "log_scaled", "acosh", "pow", "xlogy"):
        x, y = x + 2, y + 2
    elif op in elementwise.ROUNDINGS:
        x = x * 5
    tensors = [x, y][: len(ops.OF_FORMULAS[op].takes)]
    synonyms = {"norm_root": "sqrt", "log_scaled": "log", "rounded_sub": "sub"} | {
        o: f"bitwise_{o}" for o in ("and", "or", "xor", "not")
    }
    if op == "quotient":
        expected = x.div(y, rounding_mode="trunc")
    else:
        expected = getattr(torch, synonyms.get(op, op))(*tensors)
    check_written(LazyTensor._wrap(elementwise.apply(op, *map(leaves.from_tensor, tensors))), expected)
    assert (expected.dtype is torch.bool) == (op in COMPARISONS)


def lazy_if(x):
    return {"lazy": True} if isinstance(x, LazyTensor) else {}


def total(x, dim):
    return x.sum(dim, **lazy_if(x))


PICKS = torch.tensor([2, -1, 0, -3])

# Each takes a (3, 4) and a (4,) tensor.
FORMULAS = {
    "slices": lambda x, y: x[1:, ::2] * y[-1],
    "flip": lambda x, y: x.T.flip(0) - y[:, None],
    "windows": lambda x, y: x.unfold(1, 2, 2) + y[:2],
    "diagonal": lambda x, y: x.diagonal(1) / y[1:],
    "unit axes": lambda x, y: x[:, None, :1] * y[None, :, None],
    "reshape": lambda x, y: (x + y).reshape(2, 6),
    "flatten": lambda x, y: x.T.flatten(),
    "split axis": lambda x, y: x.reshape(3, 2, 2) * y.reshape(2, 2),
    "cat": lambda x, y: torch.cat([x, y[None], x[:0], x[1:].sin()]),
    "sum of cat": lambda x, y: total(torch.cat([x[0], y]).exp(), 0) + torch.cat([x[0], y])[5],
    "cat of a scan": lambda x, y: torch.cat([y.cumsum(0, **lazy_if(y))[1:], y.topk(2, **lazy_if(y))[0], y]),
    "gather": lambda x, y: x[PICKS] * y,
    "gather from a view": lambda x, y: x[:, 1:].flip(1)[:, PICKS] + y,
    "gather winners": lambda x, y: y.take_along_dim(x.argmax(1, **lazy_if(x)), 0),
    "bools as numbers": lambda x, y: (x > 0) * y + total(x < y, 0),
    "logic": lambda x, y: ((x > 0) & ~(y > 0)) ^ ((x < y) | (y > 1)) + (x > 1) * (y < 1),
    "compared bools": lambda x, y: (x > 0) > (y > 0),
    "casts": lambda x, y: (x * 3).long() + x.relu().bool().double() * y.detach(),
    "nested masks": lambda x, y: total(total(x.where(x > y, 0), 1).exp(), 0),
    "masks in a condition": lambda x, y: y.where(total(x.where(x > 0, 0), 0) > 0.5, -y),
    "mask in a maximum": lambda x, y: total(x.where(x > y, -9).amax(1, **lazy_if(x)), 0),
    "differences": lambda x, y: total(x - y, 0) + total(x - y, 1)[:, None] + total(x - y[0], (0, 1)),
    "short axes": lambda x, y: total(x[:1], 0) + total(x[:0], 0) + x[:1].logsumexp(0, **lazy_if(x)),
    "prod": lambda x, y: (x + y).prod(1, **lazy_if(x)),
    "mean": lambda x, y: (x * y).mean(**lazy_if(x)),
    "var": lambda x, y: (x - y).var(**lazy_if(x)),
    "std": lambda x, y: x.std(0, **lazy_if(x)),
    "norm": lambda x, y: x.norm(p=3, dim=1, **lazy_if(x)),
    "amax": lambda x, y: (x * y).amax((0, 1), **lazy_if(x)),
    "amin": lambda x, y: (x * y).amin(0, **lazy_if(x)) ** 2,
    "tied argmin": lambda x, y: x.sign().argmin(1, **lazy_if(x)),
    "flat argmax": lambda x, y: x.argmax(**lazy_if(x)),
    "any and all": lambda x, y: (x > y).any(0, **lazy_if(x)) & ~(x > 0).all(0, **lazy_if(x)),
    "topk values": lambda x, y: (x + y).topk(2, 1, **lazy_if(x))[0],
    "topk indices": lambda x, y: x.topk(2, 0, largest=False, **lazy_if(x))[1],
    "cumsum": lambda x, y: (x * y).cumsum(1, **lazy_if(x)),
    "logsumexp": lambda x, y: x.logsumexp((0, 1), **lazy_if(x)),
    "softmax": lambda x, y: x.softmax(1) * y + x.log_softmax(0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_keep_their_values(name):
    x, y = randn(3, 4), randn(4)
    check_written(FORMULAS[name](LazyTensor(x), LazyTensor(y)), FORMULAS[name](x, y))


@pytest.mark.parametrize("name", ["slices", "flip", "diagonal", "gather", "cumsum", "softmax", "std"])
def test_round_trips_find_their_own_lengths(name):
    x, y = randn(3, 4), randn(4)
    lazy = FORMULAS[name](LazyTensor(x), LazyTensor(y))
    assert_close(from_sympy(lazy.to_sympy(), **inputs_of(lazy)), FORMULAS[name](x, y))


def test_reshaped_subscripts_are_exact():
    x = randn(2, 49)
    check_written(LazyTensor(x).flatten(), x.flatten())


def test_a_reversed_scan_finds_its_length():
    x = randn(5)
    expr = LazyTensor(x).cumsum(0, reverse=True, lazy=True).to_sympy()
    assert_close(from_sympy(expr, x=x), x.flip(0).cumsum(0).flip(0))


def test_bool_inputs_ranges_and_nan():
    mask, x = torch.tensor([True, False, True]), torch.tensor([math.nan, 2.0, 3.0], dtype=torch.float64)
    lazy = lazyops.where(mask, lazyops.arange(3), -1) + (LazyTensor(mask) | False)
    check_written(lazy, torch.tensor([1, -1, 3]))
    check_written(LazyTensor(x).nan_to_num(7.0), x.nan_to_num(7.0))
    check_written(~LazyTensor(mask.to(torch.uint8)), ~mask.to(torch.uint8))


def test_numbers_that_sympy_would_reject_or_make_complex():
    x, zero = LazyTensor(randn(3)), lazyops.arange(1, dtype=torch.float64)[0]
    assert (x / 0).to_sympy() == sympy.oo * X[i]
    assert (x < math.nan).to_sympy() is sympy.false
    assert x.clamp(min=math.nan).to_sympy() is sympy.nan
    assert [each.to_sympy() for each in (zero.log(), (zero - 1).sqrt())] == [-sympy.oo, sympy.nan]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, s: total((x - s).abs() * s, 1),
        lambda x, s: (x * s).logsumexp(1, **lazy_if(x)),
        lambda x, s: (x * s).sin().amax(1, **lazy_if(x)),
        lambda x, s: total((x * s).where(x > 0, s**2).exp(), 1),
    ],
)
def test_sympy_differentiates_what_is_written(formula):
    x, s = randn(2, 3), randn().requires_grad_()
    lazy = formula(LazyTensor(x), LazyTensor(s.detach()))
    (expected,) = torch.autograd.grad(formula(x, s)[1], s)
    slope = sympy.diff(lazy.to_sympy(), sympy.Symbol("y"))
    assert by_substitution(slope, inputs_of(lazy), [1]) == pytest.approx(expected.item())
    assert_close(from_sympy(slope, **inputs_of(lazy)).materialize()[1], expected)


def test_latex():
    x = LazyTensor(randn(4, 5))
    assert (x * x).sum(1, lazy=True)._repr_latex_() == r"$out_{i} = \sum_{j=0}^{4} {x}_{i,j}^{2}$"
    assert x.max(1, lazy=True)._repr_latex_() == r"$out_{i} = \max_{j}\left({x}_{i,j}\right)$"
    assert (
        x[0].argmin(lazy=True)._repr_latex_() == r"$out = \operatorname*{argmin}_{i}\left({x}_{0,i}\right)$"
    )
    assert str(x.max(1, lazy=True).to_sympy()) == "Maximum(x[i, j], (j, 0, 4))"
    assert x.max(1, lazy=True).to_sympy().free_symbols == {i, sympy.Symbol("x")}


@pytest.mark.parametrize(
    ("step", "times"),
    [
        (lambda e: e.sin(), 500),
        (lambda e: e.sin() + e.cos(), 25),
        (lambda e: (e * 0.5 + 1).tanh(), 200),
        (lambda e: e.where(e > 0, 1), 40),
        (lambda e: e.cumsum(0, lazy=True) + e, 30),
        (lambda e: e.take_along_dim(e.long(), 0), 30),
    ],
)
def test_large_formulas_are_refused_quickly(step, times):
    lazy = functools.reduce(lambda e, _: step(e), range(times), LazyTensor(randn(4)))
    start = time.process_time()
    assert lazy._repr_latex_() is None
    assert time.process_time() - start < 1
    with pytest.raises(ValueError, match="too large for sympy"):
        lazy.to_sympy()


def test_long_graphs_with_short_formulas_are_written():
    x = LazyTensor(randn(4))
    assert functools.reduce(lambda e, _: e + e, range(60), x).to_sympy() == 2**60 * X[i]
    assert functools.reduce(lambda e, _: e.flip(0) + 1, range(1000), x).to_sympy() == X[i] + 1000
    assert functools.reduce(lambda e, _: e**2, range(40), 2 * x).to_sympy().has(X[i] ** 2**40)


# Reading

FUNCTIONS = [
    *(getattr(sympy, name)(a) for name in ("sec", "csc", "cot", "sech", "csch", "coth", "acot", "acsch")),
    *(function(a) for function in (sympy.sinc, sympy.gamma, sympy.factorial, sympy.frac, sympy.Heaviside)),
    *(cfunctions.log1p(b), cfunctions.expm1(a), cfunctions.log10(b), cfunctions.hypot(a, b)),
    *(sympy.asec(b + 1), sympy.acsc(b + 1), sympy.acoth(b + 1), sympy.asech(b / 9), sympy.loggamma(b)),
    *(
        sympy.Mod(a, b),
        sympy.Max(a, b, 1),
        sympy.Min(a, Rational(1, 3)),
        sympy.Abs(sympy.exp(a)),
        sympy.cbrt(b),
    ),
    *(b**a, 2**a, a**-3, 1 / sympy.sqrt(b), b ** Rational(-3, 2), -a / (3 * b), -a - b, sympy.log(b, 3)),
    sympy.pi * a + sympy.E - Rational(2, 7) * b + sympy.sqrt(2) + 0.1,
    Piecewise((a, (a > 0) & (b < 2)), (Rational(1, 3), sympy.Xor(a < -1, b > 3)), (sympy.pi, True)),
    Piecewise(
        (Rational(1, 3), sympy.Implies(a > 0, b > 3)), (0.1, sympy.Equivalent(a > 1, b > 1)), (0, True)
    ),
    Sum(a**k / sympy.factorial(k), (k, 0, 6)),
    Product(a + k, (k, 1, 3)),
]


@pytest.mark.parametrize("expr", FUNCTIONS, ids=str)
def test_functions_agree_with_sympy_in_float64(expr):
    points = [(-2.5, 0.3), (-0.7, 4.0), (0.4, 1.5), (3.25, 2.5)]
    expected = [float(expr.subs({a: Rational(x), b: Rational(y)}).doit().evalf(30)) for x, y in points]
    x, y = torch.tensor(points, dtype=torch.float64).T
    assert_close(from_sympy(expr, a=x, b=y), torch.tensor(expected, dtype=torch.float64))


def test_special_points():
    x = torch.tensor([0.0, -1.0, math.nan])
    assert_same(from_sympy(sympy.sinc(a), a=x[:1]), torch.ones(1))
    assert_same(from_sympy(sympy.gamma(a), a=x), torch.tensor([math.inf, math.nan, math.nan]))
    assert_same(from_sympy(sympy.Heaviside(a), a=x), torch.tensor([0.5, 0, math.nan]))
    assert_same(from_sympy(Piecewise((sympy.oo, a < 0)), a=x), torch.tensor([math.nan, math.inf, math.nan]))
    assert_same(from_sympy(a / b, a=x, b=0), x / 0)
    assert_same(from_sympy(Piecewise((1 / b, b > 0), (a, True)), a=x, b=0), x)


def test_dtypes():
    whole, x = torch.tensor([100, -3], dtype=torch.int8), randn(2)
    assert_same(from_sympy(a / 2, a=whole), whole / 2)
    assert_same(from_sympy(a * b / 2, a=whole, b=whole), whole.float() ** 2 / 2)
    assert_same(from_sympy(a**2 - 2 * a, a=whole.long()), whole.long() ** 2 - 2 * whole.long())
    assert_same(from_sympy(sympy.floor(a / 3), a=torch.tensor([2**60 + 2])), torch.tensor([(2**60 + 2) // 3]))
    assert_same(from_sympy(a + b, a=x > -9, b=x < 9), torch.tensor([2, 2]))
    assert_same(from_sympy(a > 0, a=x), x > 0)
    assert from_sympy(sympy.pi * a / 3, a=x.half()).dtype is torch.float16
    assert_close(from_sympy(b * sympy.sqrt(a + 4) / 3, a=whole, b=x), x * (whole.double() + 4).sqrt() / 3)
    assert_close(from_sympy(a * sympy.exp(b) / b**2, a=x, b=0.1), x * math.exp(0.1) / 0.01)


def test_arithmetic_becomes_the_ops_that_a_person_would_write():
    def ops(expr):
        nodes = walk([from_sympy(expr, a=randn(2), b=randn(2))._node])
        return sorted(node.attr for node in nodes if node.kind == "map")

    assert ops(a - b) == ["sub"]
    assert ops(a / b) == ["div"]
    assert ops(sympy.sqrt(a) - b**2 / 2) == ["div", "pow", "sqrt", "sub"]


def test_the_result_is_lazy_and_differentiable():
    x, y = randn(5, 1).requires_grad_(), randn(6)
    lazy = from_sympy(sympy.exp(-((a - b) ** 2) / n), a=x, b=LazyTensor(y), n=0.3, unused=randn(7))
    y += 1
    dense = (-((x - y) ** 2) / 0.3).exp()
    assert_close(lazy, dense)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (lazy, dense)))


def test_subscripts_and_limits():
    x, y, m = randn(6), randn(3), randn(3, 3)
    assert_close(from_sympy(X[j] * Y[i], x=x, y=y), y[:, None] * x)
    assert_close(from_sympy(X[i + 1] - X[i], x=x), x.diff())
    assert_close(from_sympy(X[-1] + X[n], x=x, n=2), x[-1] + x[2])
    assert_close(from_sympy(Sum(X[i + j] * Y[j], (j, 0, n - 1)), x=x, y=y, n=3), x.unfold(0, 3, 1) @ y)
    assert_close(from_sympy(Sum(X[i, j], (j, 0, i), (i, 0, 2)), x=m), m.tril().sum())
    assert_close(from_sympy(Product(X[j], (j, i, 5)), x=x), x.flip(0).cumprod(0).flip(0))
    assert_close(from_sympy(Sum(a, (j, 1, 4)) + Sum(X[j], (j, 3, 2)), a=y, x=x), 4 * y)
    convolution = torch.from_numpy(np.convolve(x, y)[:3])
    assert_close(from_sympy(Sum(X[j] * Y[i - j], (j, 0, i)), x=x, y=y), convolution)
    row = sympy.Idx("r", (1, 4))
    assert_close(from_sympy(row * X[row], x=x), torch.arange(1, 5) * x[1:5])
    picks = torch.tensor([1, 9])
    guarded = Piecewise((X[Y[i]], Y[i] < 6), (0, True))
    assert_close(from_sympy(guarded, x=x, y=picks), torch.stack([x[1], x[1] * 0]))
    with pytest.raises(IndexError):
        from_sympy(X[Y[i]], x=x, y=picks).materialize()


def test_a_running_sum_is_a_scan():
    assert "scan" in {node.kind for node in walk([from_sympy(Sum(X[j], (j, 0, i)), x=randn(9))._node])}


def test_deep_and_shared_expressions_are_read_in_linear_time():
    deep = functools.reduce(lambda e, _: sympy.sin(e, evaluate=False), range(1500), a)
    assert len(walk([from_sympy(deep, a=randn(2))._node])) == 1501
    shared = functools.reduce(lambda e, _: sympy.atan2(e, e, evaluate=False), range(60), a)
    assert len(walk([from_sympy(shared, a=randn(2))._node])) == 61


@pytest.mark.parametrize(
    ("expr", "error", "message"),
    [
        ("a + 1", TypeError, "a string is never parsed"),
        (a + n, TypeError, "no value for n.*Got: a, x, y"),
        (Sum(X[j], (j, 0, n)), TypeError, "no value for n"),
        (a + sympy.Symbol("a", positive=True), ValueError, "two different symbols are named a"),
        (sympy.besselj(0, a), TypeError, "besselj is not supported"),
        (sympy.Function("f")(1) + a, TypeError, "f is not supported"),
        (sympy.Derivative(a**2, a), TypeError, r"call doit\(\) first"),
        (sympy.I * a, ValueError, "complex numbers"),
        (X[i, j], lazyops.ShapeError, r"x\[i, j\] needs a tensor of rank 2, but it has shape \(3,\)"),
        (X[i] + Y[i], lazyops.ShapeError, r"length 3 in x\[i\] and 4 in y\[i\]"),
        (X[i + j], lazyops.ShapeError, r"pass i=lazyops.arange\(length\)"),
        (Piecewise((X[i], i < 3), (Y[i - 3], True)), lazyops.ShapeError, "length of the index i"),
        (Piecewise((X[a], Eq(a, 0)), (0, True)), lazyops.DTypeError, "subscript a must be an integer"),
        (Sum(a**k, (k, 0, sympy.oo)), ValueError, "limits must be finite integers"),
    ],
    ids=str,
)
def test_errors_name_their_cause(expr, error, message):
    with pytest.raises(error, match=message):
        from_sympy(expr, a=randn(3), x=randn(3), y=randn(4))
