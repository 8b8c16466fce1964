"""Each operation as a formula string, as methods and in dense torch."""

import math
from types import SimpleNamespace

import scipy.interpolate
import torch

from lazyops.keops.torch import LazyTensor

ROWS, COLUMNS = 4, 5
# x, y, a and b lie between 0.1 and 0.9, u and v on both sides of zero, and the knots k are in order.
VARIABLES = {
    "x": ("Vi", 3), "y": ("Vj", 3), "a": ("Vi", 1), "b": ("Vj", 1), "u": ("Vi", 6), "v": ("Vj", 6),
    "p": ("Pm", 9), "k": ("Pm", 7),
}  # fmt: skip
ALIASES = [f"{name} = {kind}({dim})" for name, (kind, dim) in VARIABLES.items()]


def data():
    """Arguments for `ALIASES`, in float64."""
    leading = {"Vi": (ROWS,), "Vj": (COLUMNS,), "Pm": ()}
    tensors = {
        name: 0.1 + 0.8 * torch.rand(*leading[kind], dim, dtype=torch.float64)
        for name, (kind, dim) in VARIABLES.items()
    }
    tensors |= {name: 5 * tensors[name] - 2.5 for name in "uv"}
    tensors["k"] = (torch.arange(7) + tensors["k"]) / 5 - 0.2
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def _placed(name, tensor):
    return {"Vi": tensor.unsqueeze(-2), "Vj": tensor[None], "Pm": tensor[None, None]}[VARIABLES[name][0]]


def lazy(tensors):
    return SimpleNamespace(**{name: LazyTensor(_placed(name, x)) for name, x in tensors.items()})


def dense(tensors):
    """Each variable has a copy for each pair, so that derivatives are those of one pair."""
    return SimpleNamespace(
        **{name: _placed(name, x).expand(ROWS, COLUMNS, -1) for name, x in tensors.items()}
    )


def total(x):
    return x.sum(-1, keepdim=True)


def cat(*pieces):
    return torch.cat(pieces, -1)


def grad(f, x, cotangent):
    return torch.autograd.grad(f, x, cotangent.expand_as(f), create_graph=True)[0]


def jacobian(f, x):
    return torch.stack([grad(f, x, unit) for unit in torch.eye(f.shape[-1], dtype=f.dtype)], -2)


def _trace(f, x):
    return total(jacobian(f, x).diagonal(dim1=-2, dim2=-1))


def _einsum(equation, a, shape_a, b, shape_b):
    equation = "..." + equation.replace(",", ",...").replace("->", "->...")
    return torch.einsum(equation, a.unflatten(-1, shape_a), b.unflatten(-1, shape_b)).flatten(2)


def _z(x):
    return torch.complex(x[..., 0::2], x[..., 1::2])


def _reals(z):
    return torch.view_as_real(z.resolve_conj()).flatten(-2)


def _field(t):
    return (t.x * t.y).sin() * (t.x * t.x).sum(-1)[..., None]


def _lazy_field(t):
    return (t.x * t.y).sin() * t.x.sqnorm2()


def soft_warping(x, y, gamma):
    infinite = torch.full_like(gamma[..., 0], math.inf)
    costs = [torch.zeros_like(infinite)] + [infinite] * y.shape[-1]
    for a in x.unbind(-1):
        row = [infinite]
        for j, b in enumerate(y.unbind(-1)):
            before = torch.stack(
                [each for each in (costs[j], costs[j + 1], row[j]) if each is not infinite], -1
            )
            row.append((a - b) ** 2 - gamma[..., 0] * (-before / gamma).logsumexp(-1))
        costs = row
    return costs[-1][..., None]


def scipy_splines(knots, points, order):
    elements = (knots[k : k + order + 2] for k in range(len(knots) - order - 1))
    columns = [scipy.interpolate.BSpline.basis_element(each, extrapolate=False)(points) for each in elements]
    return torch.stack(list(map(torch.tensor, columns)), -1).nan_to_num()


def _hats(knots, x):
    left, middle, right = knots[..., :-2], knots[..., 1:-1], knots[..., 2:]
    return torch.minimum((x - left) / (middle - left), (right - x) / (right - middle)).relu()


def _same(function):
    """For what a KeOps LazyTensor spells as torch does."""
    return function, function


_FIELD = "Sin(x * y) * SqNorm2(x)"

# A formula string: its spelling with methods, if it has one, and its dense value.
EXAMPLES = {
    "(x + y) * a - y / b": _same(lambda t: (t.x + t.y) * t.a - t.y / t.b),
    "Subtract(Add(x, 2), Mult(3, Divide(1, y)))": _same(lambda t: t.x + 2 - 3 * (1 / t.y)),
    "0.25 * -x + (1 - y) + 1 / 2": _same(lambda t: 0.25 * -t.x + (1 - t.y) + 0.5),
    "Minus(x) * IntCst(-3) * IntInv(4) + RatCst(2, 3) + Zero(3)": _same(lambda t: t.x * 0.75 + 2 / 3),
    "Exp(x - y) + Log(x * y)": _same(lambda t: (t.x - t.y).exp() + (t.x * t.y).log()),
    "Sin(u * v) * Cos(u) + Abs(u - v)": _same(lambda t: (t.u * t.v).sin() * t.u.cos() + abs(t.u - t.v)),
    "Asin(x * y) * Acos(x - y) + Atan(x)": _same(
        lambda t: (t.x * t.y).asin() * (t.x - t.y).acos() + t.x.atan()
    ),
    "Atan2(u, v) * Sign(u - v)": _same(lambda t: t.u.atan2(t.v) * (t.u - t.v).sign()),
    "Sqrt(x + y) * Rsqrt(x + b)": _same(lambda t: (t.x + t.y).sqrt() * (t.x + t.b).rsqrt()),
    "Square(u - v) + Pow(u + v, 3) * Inv(b)": _same(lambda t: (t.u - t.v).square() + (t.u + t.v) ** 3 / t.b),
    "Powf(x, y) + Pow(x + y, -2) + x**b + y**1.5 + 2**x": _same(
        lambda t: t.x**t.y + (t.x + t.y) ** -2 + t.x**t.b + t.y**1.5 + 2**t.x
    ),
    "ReLU(u - v)": _same(lambda t: (t.u - t.v).relu()),
    "Clamp(u * v, -a, b) + ClampInt(u + v, -1, 2)": _same(
        lambda t: (t.u * t.v).clamp(-t.a, t.b) + (t.u + t.v).clamp(-1, 2)
    ),
    "Round(u * v, 1) * u": (
        lambda t: (t.u * t.v).round(1) * t.u,
        lambda t: (t.u * t.v).round(decimals=1) * t.u,
    ),
    "Floor(u * v) * u": (None, lambda t: (t.u * t.v).floor() * t.u),
    "XLogX(x * y)": (lambda t: (t.x * t.y).xlogx(), lambda t: torch.xlogy(t.x * t.y, t.x * t.y)),
    "SinXDivX(u * v)": (lambda t: (t.u * t.v).sinxdivx(), lambda t: (t.u * t.v / math.pi).sinc()),
    "SinXDivX(3.141592653589793 * u * v)": _same(lambda t: (t.u * t.v).sinc()),
    "Step(u - v) * u": (lambda t: (t.u - t.v).step() * t.u, lambda t: (t.u >= t.v) * t.u),
    "DiffClampInt(u * v, -1, 1) * u": (None, lambda t: ((t.u * t.v).abs() <= 1) * t.u),
    "IfElse(u - v, u, b)": (lambda t: (t.u - t.v).ifelse(t.u, t.b), lambda t: t.u.where(t.u >= t.v, t.b)),
    "Mod(u * v, b, -a)": (lambda t: (t.u * t.v).mod(t.b, -t.a), lambda t: (t.u * t.v + t.a) % t.b - t.a),
    "(x < y) * x + (x >= b) * y + (x > y) * a + (x <= b) * b": _same(
        lambda t: (t.x < t.y) * t.x + (t.x >= t.b) * t.y + (t.x > t.y) * t.a + (t.x <= t.b) * t.b
    ),
    "LessThan(x, y) * x + LessOrEqual(y, a)": _same(lambda t: (t.x < t.y) * t.x + (t.y <= t.a)),
    "(Sign(u) == Sign(v)) * u + (Sign(u) != Sign(v)) * v + Equal(a, a) + NotEqual(b, b)": _same(
        lambda t: (t.u.sign() == t.v.sign()) * t.u + (t.u.sign() != t.v.sign()) * t.v + 1
    ),
    "Factorize(Exp(x * y), x * y) + AutoFactorize(x)": (
        lambda t: (t.x * t.y).exp().factorize(t.x * t.y) + t.x.auto_factorize(),
        lambda t: (t.x * t.y).exp() + t.x,
    ),
    "(x | y) * Scalprod(u, v) + Sum(x * b)": (
        lambda t: (t.x | t.y) * (t.u | t.v) + (t.x * t.b).sum(-1),
        lambda t: total(t.x * t.y) * total(t.u * t.v) + total(t.x * t.b),
    ),
    "Max(u * v) * ArgMin(u + v) + Min(x * y) * ArgMax(x + y)": (
        lambda t: (t.u * t.v).max() * (t.u + t.v).argmin(2) + (t.x * t.y).min(dim=-1) * (t.x + t.y).argmax(),
        lambda t: ((t.u * t.v).amax(2) * (t.u + t.v).argmin(2) + (t.x * t.y).amin(2) * (t.x + t.y).argmax(2))[
            ..., None
        ],
    ),
    "SqDist(x, y) * Norm2(u - v) + SqNorm2(x * b)": (
        lambda t: t.x.sqdist(t.y) * (t.u - t.v).norm(-1) + (t.x * t.b).sqnorm2(),
        lambda t: total((t.x - t.y) ** 2) * total((t.u - t.v) ** 2).sqrt() + total((t.x * t.b) ** 2),
    ),
    "Normalize(x - y)": (
        lambda t: (t.x - t.y).normalize(),
        lambda t: (t.x - t.y) / total((t.x - t.y) ** 2).sqrt(),
    ),
    "WeightedSqNorm(b, x) + WeightedSqDist(y, x, y) + SqNormIso(a, y) + SqNormDiag(x, y)": (
        lambda t: (
            t.x.weightedsqnorm(t.b) + t.x.weightedsqdist(t.y, t.y) + t.y.weightedsqnorm(t.a) + (t.x | t.y**2)
        ),
        lambda t: total(t.b * t.x**2 + t.y * (t.x - t.y) ** 2 + (t.a + t.x) * t.y**2),
    ),
    "WeightedSqNorm(p, x - y) + SymSqNorm(p, x)": (
        lambda t: t.x.weightedsqdist(t.y, t.p) + t.x.weightedsqnorm(t.p),
        lambda t: sum(total(t.p * _einsum("a,b->ab", d, (3,), d, (3,))) for d in (t.x - t.y, t.x)),
    ),
    "Concat(Elem(u * v, 4), Concat(Extract(u, 1, 2), y))": (
        lambda t: LazyTensor.cat([(t.u * t.v)[:, :, 4], t.u[1:3], t.y], -1),
        lambda t: cat((t.u * t.v)[..., 4:5], t.u[..., 1:3], t.y),
    ),
    "ElemT(a * b, 6, 2) + ExtractT(x * y, 1, 6) + SumT(b, 6)": (
        None,
        lambda t: (
            torch.nn.functional.pad(t.a * t.b, (2, 3)) + torch.nn.functional.pad(t.x * t.y, (1, 2)) + t.b
        ),
    ),
    "OneHot(3 * (a + b), 4) * a": (
        lambda t: (3 * (t.a + t.b)).one_hot(4) * t.a,
        lambda t: ((3 * (t.a + t.b)).round() == torch.arange(4)) * t.a,
    ),
    "MatVecMult(u, y)": (lambda t: t.u.matvecmult(t.y), lambda t: _einsum("ab,b->a", t.u, (2, 3), t.y, (3,))),
    "VecMatMult(x, v)": (lambda t: t.x.vecmatmult(t.v), lambda t: _einsum("a,ab->b", t.x, (3,), t.v, (3, 2))),
    "TensorProd(x, v)": (lambda t: t.x.tensorprod(t.v), lambda t: _einsum("a,b->ab", t.x, (3,), t.v, (6,))),
    "DifferenceMatrix(x, v)": (
        lambda t: t.x.difference_matrix(t.v),
        lambda t: (t.x[..., None] - t.v[..., None, :]).flatten(2),
    ),
    "TensorDot(u, v, Ind(2, 3), Ind(3, 2), Ind(1), Ind(0))": (
        lambda t: t.u.keops_tensordot(t.v, (2, 3), (3, 2), (1,), (0,)),
        lambda t: _einsum("ab,bc->ac", t.u, (2, 3), t.v, (3, 2)),
    ),
    "TensorDot(u, v, [2, 3], [3, 2], [0, 1], [1, 0])": (
        lambda t: t.u.keops_tensordot(t.v, (2, 3), (3, 2), (0, 1), (1, 0)),
        lambda t: total(t.u * t.v[..., [0, 2, 4, 1, 3, 5]]),
    ),
    "TensorDot(u, y, [2, 3], [3], [], [], [1, 2, 0])": (
        lambda t: t.u.keops_tensordot(t.y, (2, 3), (3,), (), (), (1, 2, 0)),
        lambda t: _einsum("ab,c->cab", t.u, (2, 3), t.y, (3,)),
    ),
    "Kron(u, v, [2, 3], [3, 2])": (
        lambda t: t.u.keops_kron(t.v, [2, 3], [3, 2]),
        lambda t: _einsum("ab,cd->acbd", t.u, (2, 3), t.v, (3, 2)),
    ),
    "BSpline(k, a * b, 1)": (lambda t: t.k.bspline(t.a * t.b, 1), lambda t: _hats(t.k, t.a * t.b)),
    "SoftDTW_SqDist(x, v, b)": (
        lambda t: t.x.softdtw_sqdist(t.v, t.b),
        lambda t: soft_warping(t.x, t.v, t.b),
    ),
    "ComplexReal(u) * ComplexImag(v) + ComplexAbs(u * b) * ComplexAngle(v) + ComplexSquareAbs(u)": (
        None,
        lambda t: _z(t.u).real * _z(t.v).imag + _z(t.u * t.b).abs() * _z(t.v).angle() + _z(t.u).abs() ** 2,
    ),
    "ComplexAdd(ComplexMult(u, Conj(v)), ComplexSubtract(Real2Complex(x), Imag2Complex(y)))": (
        None,
        lambda t: _reals(_z(t.u) * _z(t.v).conj() + t.x - 1j * t.y),
    ),
    "ComplexDivide(ComplexExp(u), v) + ComplexRealScal(a, ComplexExp1j(x * y))": (
        None,
        lambda t: _reals(_z(t.u).exp() / _z(t.v) + t.a * (1j * t.x * t.y).exp()),
    ),
    "ComplexScal(ComplexSum(u), v) + ComplexSumT(ComplexSum(v), 6) + ComplexPow(u, 3)": (
        None,
        lambda t: _reals(total(_z(t.u)) * _z(t.v) + total(_z(t.v)) + _z(t.u) ** 3),
    ),
    f"Grad({_FIELD}, x, x + y)": (
        lambda t: _lazy_field(t).grad(t.x, t.x + t.y),
        lambda t: grad(_field(t), t.x, t.x + t.y),
    ),
    f"Grad(Grad({_FIELD}, x, y), y, x)": (
        lambda t: _lazy_field(t).grad(t.x, t.y).grad(t.y, t.x),
        lambda t: grad(grad(_field(t), t.x, t.y), t.y, t.x),
    ),
    "Grad(Max(Extract(p, 2, 3) * x) * Sum(MatVecMult(p, y)), p, b)": (
        lambda t: ((t.p[2:5] * t.x).max() * t.p.matvecmult(t.y).sum()).grad(t.p, t.b),
        lambda t: grad(
            (t.p[..., 2:5] * t.x).amax(-1, True) * total(_einsum("ab,b->a", t.p, (3, 3), t.y, (3,))), t.p, t.b
        ),
    ),
    "Grad(y, x, y) + Diff(y, x, y) + x": (
        lambda t: t.y.grad(t.x, t.y) + t.y.diff(t.x, t.y) + t.x,
        lambda t: t.x,
    ),
    f"Diff(Concat({_FIELD}, b), x, x * y)": (
        lambda t: _lazy_field(t).concat(t.b).diff(t.x, t.x * t.y),
        lambda t: (jacobian(cat(_field(t), t.b), t.x) * (t.x * t.y)[..., None, :]).sum(-1),
    ),
    "GradMatrix(v * SqDist(x, y), x)": (
        lambda t: (t.v * t.x.sqdist(t.y)).grad_matrix(t.x),
        lambda t: jacobian(t.v * total((t.x - t.y) ** 2), t.x).flatten(2),
    ),
    f"Divergence({_FIELD}, x)": (lambda t: _lazy_field(t).divergence(t.x), lambda t: _trace(_field(t), t.x)),
    f"Laplacian(Sum({_FIELD}), y)": (
        lambda t: _lazy_field(t).sum().laplacian(t.y),
        lambda t: _trace(grad(_field(t), t.y, torch.ones((), dtype=torch.float64)), t.y),
    ),
    "TraceOperator(x * (x | y), y)": (
        lambda t: (t.x * (t.x | t.y)).trace_operator(t.y),
        lambda t: total(t.x**2),
    ),
    "AdjointOperator(a * y, y, x) + SumLinOperator(x * y, y)": (None, lambda t: t.a * t.x + total(t.x)),
}
