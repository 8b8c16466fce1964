import math
import random
import re

import pytest
import torch

import lazyops
from lazyops.keops import _warping
from lazyops.keops._operations import OPERATIONS
from lazyops.keops.torch import Genred, LazyTensor, Pm, Vi, Vj
from tests.keops import examples
from tests.keops.comparing import assert_close, assert_same_with_gradients
from tests.keops.examples import ALIASES, EXAMPLES, cat, total


def test_every_operation_has_an_example():
    assert set(re.findall(r"(\w+)\(", " ".join(EXAMPLES))) - {"Ind"} == OPERATIONS.keys()


@pytest.mark.parametrize("formula", EXAMPLES)
def test_an_operation_as_a_string_and_as_methods(formula):
    with_methods, dense = EXAMPLES[formula]
    data, axis = examples.data(), len(formula) % 2
    expected = dense(examples.dense(data)).sum(axis)
    assert_same_with_gradients(Genred(formula, ALIASES, axis=axis)(*data.values()), expected, data.values())
    if with_methods:
        with torch.no_grad():
            lazy = examples.lazy(data)
            assert_close((with_methods(lazy) + 0 * lazy.a * lazy.b).sum(axis), expected)


def test_operations_that_rearrange_vectors_on_every_backend(target):
    names = ("Concat(Elem", "MatVecMult", "ComplexAdd", "BSpline", "Divergence", "OneHot")
    chosen = [formula for formula in EXAMPLES if formula.startswith(names)]
    formula = " + ".join(f"Sum(Sin({each}))" for each in chosen)
    data = examples.data()
    expected = sum(total(EXAMPLES[each][1](examples.dense(data)).sin()) for each in chosen).sum(1)
    with torch.no_grad():
        assert_close(Genred(formula, ALIASES, axis=1)(*data.values()), expected)


# A string, then the methods and the dense function, for operands of dimension 3 or 1.
_STEPS = [
    ("({} + {})", lambda f, g: f + g, None),
    ("({} - {})", lambda f, g: f - g, None),
    ("({} * {})", lambda f, g: f * g, None),
    ("({} / (2 + Cos({})))", lambda f, g: f / (2 + g.cos()), None),
    ("Atan2({}, Exp(Sin({})))", lambda f, g: f.atan2(g.sin().exp()), None),
    ("(Sqrt(1 + Square({})) * 0.5 - {})", lambda f, g: (1 + f**2).sqrt() * 0.5 - g, None),
    ("SqDist({}, {})", lambda f, g: f.sqdist(g), lambda f, g: total((f - g) ** 2)),
    ("Elem({} * {}, 0)", lambda f, g: (f * g)[0], lambda f, g: (f * g)[..., :1]),
    ("Max(Concat({}, {}))", lambda f, g: f.concat(g).max(), lambda f, g: cat(f, g).max(-1, True).values),
    ("IfElse(a - b, {}, {})", None, None),
    ("Sum(TensorProd({}, {}))", lambda f, g: f.tensorprod(g).sum(), lambda f, g: total(f) * total(g)),
]


def _random_formula(generator, lazy, dense):
    pool = [(name, getattr(lazy, name), getattr(dense, name)) for name in "xyab"]
    pool.append(("(x * y)", lazy.x * lazy.y, dense.x * dense.y))
    for _ in range(6):
        template, with_methods, in_torch = generator.choice(_STEPS)
        texts, lazies, denses = zip(*generator.sample([pool[-1], generator.choice(pool)], 2), strict=True)
        if with_methods is None:
            values = (lazy.a - lazy.b).ifelse(*lazies), torch.where(dense.a >= dense.b, *denses)
        else:
            values = with_methods(*lazies), (in_torch or with_methods)(*denses)
        pool.append((template.format(*texts), *values))
    return pool[-1]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_formula_with_its_gradients(seed):
    torch.manual_seed(seed)
    generator, data = random.Random(seed), examples.data()
    text, lazy, dense = _random_formula(generator, examples.lazy(data), examples.dense(data))
    name, method = generator.choice([("Sum", "sum"), ("LogSumExp", "logsumexp")])
    axis = generator.randrange(2)
    expected = getattr(dense, method)(axis)
    for actual in (Genred(text, ALIASES, name, axis)(*data.values()), getattr(lazy, method)(axis)):
        assert_same_with_gradients(actual, expected, data.values())


@pytest.mark.parametrize(
    ("formula", "point", "value", "slope"),
    [
        ("Sqrt(x)", 0, 0, 0),
        ("Rsqrt(x)", 0, 0, 0),
        ("Norm2(x)", 0, 0, 0),
        ("Normalize(x)", 0, 0, 0),
        ("Abs(x)", 0, 0, 0),
        ("XLogX(x)", 0, 0, 0),
        ("SinXDivX(x)", 0, 1, 0),
        ("SinXDivX(x)", 1e-9, 1, -1e-9 / 3),
        ("ReLU(x)", 0, 0, 1),
        ("Step(x)", 0, 1, 0),
        ("IfElse(x, 2 * x + 1, x)", 0, 1, 2),
        ("ClampInt(x, 0, 1)", 0, 0, 1),
        ("ClampInt(x, 0, 1)", 1, 1, 1),
        ("Round(x, 0)", 2.5, 3, 0),
        ("Round(x, 0)", -0.5, -1, 0),
        ("Round(x, 0)", math.nextafter(0.5, 0), 0, 0),
        ("Max(Concat(x, 2 * x))", 0, 0, 1),
    ],
)
def test_values_and_slopes_at_kinks(formula, point, value, slope):
    x = torch.tensor([[point]], dtype=torch.float64, requires_grad=True)
    result = Genred(formula, ["x = Vi(1)"], axis=1)(x)
    assert result.item() == value
    assert torch.autograd.grad(result, x)[0].item() == pytest.approx(slope, rel=1e-12, abs=0)


@pytest.mark.parametrize("order", [0, 3])
def test_splines_match_scipy_also_on_repeated_knots(order):
    knots = torch.tensor([0, 0, 0.2, 0.5, 0.5, 0.7, 1, 1.2], dtype=torch.float64)
    points = torch.linspace(-0.11, 1.3, 23, dtype=torch.float64)
    expected = examples.scipy_splines(knots.numpy(), points.numpy(), order)
    assert_close(Pm(knots).bspline(Vi(points[:, None]), order).sum(1), expected)


@pytest.mark.parametrize(
    "formula",
    [
        lambda z, w, x: z * w - w / z + z.conj(),
        lambda z, w, x: (x * z + z * x - x / w + z / x - x).exp(),
        lambda z, w, x: (2 - z) * 0.5 + 1j * x + 3 / w + (1 + 2j) - w / 2,
        lambda z, w, x: -(z**2) + (z * w) ** 5 + w**-1 + z**0,
        lambda z, w, x: (z * w).real * z.imag + abs(z - w) * (z * w).angle(),
        lambda z, w, x: (z * w)[..., 1:3],
    ],
)
def test_complex_formulas_with_their_gradients(formula):
    z, w = (
        torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((4, 1, 3), (1, 5, 1))
    )
    x = (torch.rand(1, 5, 3, dtype=torch.float64) + 1).requires_grad_()
    assert_same_with_gradients(
        formula(*map(LazyTensor, (z, w, x))).sum(1), formula(z, w, x).sum(1), (z, w, x)
    )


def test_a_fourier_transform_and_its_adjoint():
    x, f = torch.rand(6, 1, dtype=torch.float64), torch.rand(7, 1, dtype=torch.float64)
    matrix, dense = (Vi(f) * Vj(x)).exp1j(), (1j * f * x.T).exp()
    signal, spectrum = torch.randn(6, dtype=torch.complex128), torch.randn(7, 2, dtype=torch.complex128)
    assert (matrix.shape, matrix._shape, matrix.dtype) == ((7, 6), (7, 6, 2), "complex128")
    assert_close(matrix @ signal, dense @ signal)
    assert_close(matrix.rmatvec(spectrum), dense.mH @ spectrum)
    mixed = (Vi(f).real2complex().concat(Vj(x).imag2complex()) * Vj(signal.conj()[:, None])).sum(-1)
    assert_close(mixed.sum(1)[:, 0], (f + 1j * x.T) @ signal.conj())


def test_what_complex_numbers_lack_is_refused():
    z = Vi(torch.randn(4, 2, dtype=torch.complex64))
    for attempt in (z.sin, lambda: z < z, lambda: z.min(0), lambda: z | z):
        with pytest.raises(TypeError, match="not defined for complex"):
            attempt()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda x, u: x + u,
            "Add expects inputs of the same dimension or dimension 1, but got dimension 3 and dimension 4",
        ),
        (lambda x, u: x | u[0], r"shapes \(5, 1, 3\) and \(1, 6, 1\)"),
        (lambda x, u: x[3], "inside the vector, but got dimension 3 and 3"),
        (lambda x, u: x[1:9], "inside the vector"),
        (lambda x, u: x[0, :, 1], "only the last axis"),
        (lambda x, u: u.matvecmult(x), "multiple of the vector's"),
        (lambda x, u: x.weightedsqnorm(u), "weights of dimension 1, D or D²"),
        (lambda x, u: x.one_hot(3), "dimension 1"),
        (lambda x, u: x.keops_tensordot(u, (3,), (2, 2), (0,), (0,)), "equal sizes"),
        (lambda x, u: x.keops_tensordot(u, (3,), (4,), (), (), (0, 0)), "permutation"),
        (lambda x, u: x.keops_kron(u, (2,), (4,)), "multiply to the dimension"),
        (lambda x, u: x.grad(x, u), "cotangent"),
        (lambda x, u: x.bspline(u[0], 2), "order"),
        (lambda x, u: x.norm(1), "last axis"),
    ],
)
def test_wrong_dimensions_are_named(attempt, message):
    with pytest.raises(lazyops.ShapeError, match=message):
        attempt(Vi(torch.zeros(5, 3)), Vj(torch.zeros(6, 4)))


def test_time_warping_in_strips_and_unrolled(monkeypatch):
    monkeypatch.setattr(_warping, "STRIP_CELLS", 200)
    x, y = (torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 1, 2), (1, 7, 3)))
    x_i, y_j = LazyTensor(x), LazyTensor(y)
    lazy = (2 * x_i).softdtw_sqdist(y_j, 0.01) * y_j
    dense = examples.soft_warping(2 * x, y, x.new_full((2, 5, 7, 1), 0.01)) * y
    assert_same_with_gradients(lazy.sum(1), dense.sum(1), (x, y))
    assert_close(lazy.Kmin_argKmin(2, dim=2), tuple(dense.topk(2, 2, largest=False)))
    with torch.no_grad():
        assert_close(
            lazy.grad(x_i, [1, 1, 1]).sum(2),
            torch.autograd.grad(dense, x, torch.ones_like(dense))[0][:, :, 0],
        )
