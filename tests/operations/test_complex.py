"""Complex numbers on a LazyTensor, against plain torch in complex128."""

import cmath
import itertools
import math
import pickle
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lazyops
from lazyops import DTypeError, LazyTensor, ShapeError
from tests.conftest import without_interpreter
from tests.oracle import evaluated, kernels

pytestmark = pytest.mark.usefixtures("any_backend")
C64, C128 = torch.complex64, torch.complex128


def randn(*shape, dtype=C128):
    return torch.randn(shape, dtype=dtype)


def with_gradients(formula, tensors, wrap):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = evaluated(formula(*map(wrap, leaves)))
    if not result.requires_grad:
        return result
    weights = torch.arange(result.numel(), dtype=torch.float64).view(result.shape).cos()
    weights = (weights + 1j * weights.square() if result.is_complex() else weights).to(result.dtype)
    return result, torch.autograd.grad(result, leaves, weights, allow_unused=True)


def check(formula, *tensors):
    actual, expected = (with_gradients(formula, tensors, wrap) for wrap in (LazyTensor, lambda x: x))
    assert_close(actual, expected, rtol=1e-11, atol=1e-11)


UNARY = (
    "neg", "abs", "angle", "sgn", "conj", "conj_physical", "real", "imag", "reciprocal", "square", "sqrt",
    "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh",
)  # fmt: skip
# Of complex z (4, 5) and w (5,), and real x (4, 5).
FORMULAS = {
    **{name: lambda z, w, x, name=name: getattr(torch, name)(z) for name in UNARY},
    "arithmetic": lambda z, w, x: (z + w) * (x - z) / (w - 2j) - x / z + 3 / w,
    "numbers": lambda z, w, x: (2 - 1j) * x + np.complex128(1j) - torch.add(z, w, alpha=2j) + 0j * x,
    "constant powers": lambda z, w, x: z**5 + z**-3 + w**0 + z**1.5 + w**-0.5 + z.abs() ** 2,
    "other powers": lambda z, w, x: z**w + 2**z + x ** (1 + 2j) + z**0.3 + 1j**x + w**x,
    "a part that is lost": lambda z, w, x: (1j * x).real + torch.complex(x * 2, z.imag).imag,
    "known zeros": lambda z, w, x: (1j * x).exp() + (x + 0j).sqrt() + 1 / (1j * x) + (x * 1j).abs(),
    "polar": lambda z, w, x: torch.polar(x.abs(), w.real) + torch.complex(w.imag, x),
    "real numbers": lambda z, w, x: x.angle() + x.conj() + x.real,
    "pairs": lambda z, w, x: torch.view_as_real(z.T * torch.view_as_complex(x[:, 1:3] * 2)),
    "masks": lambda z, w, x: torch.where(x > 0, z, w).masked_fill(w.real > 0, 2j) + z.tril(),
    "tests": lambda z, w, x: (z == z[0]) ^ (w != w.conj()) ^ (x == 1j) ^ z.bool() ^ z.isreal(),
    "closeness": lambda z, w, x: torch.isclose(z, z + 1e-3j * x, rtol=1e-3),
    "casts": lambda z, w, x: x.cdouble() * w + z.detach() + (x > 0).to(C128),
    "views": lambda z, w, x: z.mH[1:, None].flip(0).reshape(-1, 2) + z.H[0, :2] + z.diagonal()[:2],
    "indices": lambda z, w, x: z[:, [0, 4, 4]] + z.gather(1, x.argmax(1, True)) + w[torch.tensor([1, 1, 2])],
    "joins": lambda z, w, x: torch.roll(torch.cat([z, x]), 1, 1) + F.pad(torch.stack([w, w]), (0, 0, 3, 3)),
    "sums": lambda z, w, x: z.sum(0) + (z * w).sum() + (w / z).mean(0) + x.detach().sum(0, dtype=C128),
    "empty sums": lambda z, w, x: (z * w)[:0].sum(0),
    "cumsum": lambda z, w, x: z.cumsum(1) + (1j * x).cumsum(0),
    "norms": lambda z, w, x: z.norm(dim=0) + z.norm(1, 0) + torch.norm(z, math.inf) + F.normalize(z),
    "spreads": lambda z, w, x: z.var(0) + z.std(),
    "products": lambda z, w, x: (z @ z.mH)[0] + z @ w + torch.einsum("ij,j,ij->i", z, w, z) + F.linear(w, z),
    "conjugating products": lambda z, w, x: torch.vdot(w, z[0]) + torch.linalg.vecdot(z, w) + torch.dot(w, w),
    "with factors": lambda z, w, x: torch.addmv(z[:, 0], z, w, beta=2j, alpha=1 - 1j) + torch.trace(z),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients(name):
    check(FORMULAS[name], randn(4, 5), randn(5), randn(4, 5, dtype=torch.float64))


def cauchy(v, z, w):
    return (v / (z[:, None] - w)).sum(1)


def waves(v, z, w):
    gap = z[:, None] - w
    return (torch.exp(2j * gap.abs()) * gap.sqrt() + gap.log()) @ v


@pytest.mark.parametrize("formula", [cauchy, waves])
def test_on_every_backend(target, formula):
    check(formula, randn(37), randn(19), randn(37))


@without_interpreter
def test_a_wide_product_in_single_precision(target):
    a, b = randn(40, 70, dtype=C64), randn(70, 33, dtype=C64)
    exact = a.to(C128).exp() @ b.to(C128)
    result = LazyTensor(a).exp() @ b
    assert result.dtype is C64 and (result - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.parametrize("seed", range(12))
def test_random_formula(seed):
    def formula(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(6):
            a, b = values[-1], rng.choice([*values, 1j, 0.5, 1 - 2j])
            a = rng.choice([torch.add, torch.sub, torch.mul, torch.div])(a, b) + 0.25j
            values.append(getattr(torch, rng.choice(UNARY))(a / (1 + a.abs())))
        return (values[-1] * values[0] * values[1]).sum(rng.randrange(2))

    check(formula, randn(30, 1), randn(20, dtype=torch.float64), randn(20))


@pytest.mark.parametrize("formula", [cauchy, waves, lambda v, z, w: v.angle() * z.sgn() ** w])
def test_higher_derivatives_and_transforms(formula):
    def ours(*tensors):
        return evaluated(formula(*map(LazyTensor, tensors)))

    tensors, tangents = (tuple(randn(3) for _ in range(3)) for _ in range(2))

    def second(function):
        leaves = [x.clone().requires_grad_() for x in tensors]
        first = torch.autograd.grad(function(*leaves), leaves, tangents[0], create_graph=True)
        return torch.autograd.grad(first, leaves, tangents)

    assert_close(second(ours), second(formula))
    assert_close(*(torch.func.jvp(each, tensors, tangents) for each in (ours, formula)))
    batch = randn(3, 2).conj()
    assert_close(
        *(torch.vmap(each, (None, 1, None))(tensors[0], batch, tensors[2]) for each in (ours, formula))
    )


def test_promotion_is_torchs():
    dtypes = (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64, C64, C128)
    operands = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    for a, b in itertools.product(operands, [*operands, 2, 2.0, 2j]):
        if (expected := torch.result_type(a, b)) in (C64, C128):
            assert (LazyTensor(a) * b).dtype is (b * LazyTensor(a)).dtype is expected, (a, b)


def test_leaves_of_every_kind():
    z = randn(3, 4)
    array = z.numpy()
    forms = [z.conj(), z.T, z[:1].expand(3, 4).conj(), z.conj().imag, torch._neg_view(z), z[1, 1], z[:0]]
    for tensor in forms:
        check(lambda x: x * (1 + 2j), tensor)
    for each in (array, array[::-1], array.astype(">c8")):
        assert_close((LazyTensor(each) * 1j).materialize().numpy(), each * 1j)
    assert_close(pickle.loads(pickle.dumps(LazyTensor(z) * 2j)).materialize(), z * 2j)


def test_a_result_is_an_ordinary_tensor():
    z = randn(3, 4).requires_grad_()
    result = LazyTensor(z).exp().sum(1)
    assert result._base is None
    assert_close(*(torch.autograd.grad(x.mul_(2j).real.sum(), z) for x in (result, z.exp().sum(1))))


def test_a_number_is_an_argument_of_the_kernel():
    x = LazyTensor(torch.rand(5))
    assert (x * (1 + 2j)).signature() == (x * (3 - 1j)).signature()


HARD = {
    "div": lambda z: (z * (0.5 - 0.25j)).conj() / z,
    "reciprocal": torch.reciprocal,
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "log": torch.log,
    "sgn": torch.sgn,
    "angle": torch.angle,
}


@without_interpreter
@pytest.mark.parametrize("name", HARD)
def test_every_size_keeps_its_digits(target, name):
    sizes = 2.0 ** torch.arange(-120, 126, dtype=torch.float64)
    turns = torch.tensor([1, -1, 1j, -1 + 1e-6j, 1e-4 - 1j, cmath.rect(1, 2), 1 + 1e-4j], dtype=C128)
    z = (sizes[:, None] * turns).to(C64)
    ours, exact = (
        with_gradients(HARD[name], [z], LazyTensor),
        with_gradients(HARD[name], [z.to(C128)], lambda x: x),
    )
    assert ((ours[0] - exact[0]).abs() <= 5e-7 * exact[0].abs()).all()
    # Where slopes cancel, their own size is the measure.
    slope = exact[1][0].abs().maximum(exact[0].abs().clamp(max=1e30) / z.abs() * (name in ("div", "sgn")))
    is_in_range = (slope > 1e-36) & (slope < 1e36)
    assert ((ours[1][0] - exact[1][0]).abs() <= 2e-6 * slope)[is_in_range].all()


def test_extreme_sizes_in_double_precision():
    z = torch.tensor([1e-300, 1e-160, 1e160, 1e300], dtype=torch.float64) * (3 - 4j)
    for function in HARD.values():
        assert_close(function(LazyTensor(z)).materialize(), function(z), rtol=1e-14, atol=0)


def test_zeros_and_infinities(target):
    inf = math.inf
    values = [0j, complex(-4, 0), complex(-4, -0.0), complex(inf, 1), complex(-inf, 1), complex(1, -inf)]
    z = LazyTensor(torch.tensor(values, dtype=C128))
    for ours, python in ((z.sqrt(), cmath.sqrt), (z.abs(), abs), (z.angle(), cmath.phase)):
        assert ours.materialize().tolist() == pytest.approx(list(map(python, values)))
    assert (1 / z[3:]).materialize().tolist() == [0, 0, 0]
    assert (z[:1] ** torch.tensor([0, 1, 2.5])).materialize().tolist() == [1, 0, 0]
    assert z[:1].log().materialize().tolist() == [-inf]


@pytest.mark.parametrize("dtype", [C64, C128])
def test_a_division_by_zero_is_infinite_where_torchs_is(target, dtype):
    top, zeros = torch.tensor([2 - 3j, 1j, -4, 0], dtype=dtype), torch.zeros(4, dtype=dtype)
    for function in (
        lambda z: top / z,
        lambda z: top.real / z,
        lambda z: 2 / z,
        lambda z: z.reciprocal(),
        lambda z: z**-1,
    ):
        ours, torchs = function(LazyTensor(zeros)).materialize(), function(zeros)
        assert_close(torch.view_as_real(ours), torch.view_as_real(torchs), equal_nan=True)


def test_a_cauchy_matrix_whose_infinities_are_masked(target):
    def function(v, z):
        terms = v / (z[:, None] - z)
        return terms.masked_fill(terms.isinf(), 0)

    v, z = randn(9), randn(9)
    assert_close(function(v, LazyTensor(z)).sum(1), function(v, z).sum(1))


def test_what_is_not_a_number():
    z = torch.tensor([1j, complex(math.nan, 1), complex(1, math.inf), complex(1, math.nan)])
    for function in (torch.isnan, torch.isinf, torch.isfinite, torch.nan_to_num):
        assert_close(function(LazyTensor(z)).materialize(), function(z))


def test_the_slope_at_zero_is_zero():
    for function in (torch.abs, torch.angle, torch.sgn, torch.norm):
        check(function, torch.zeros(2, dtype=C128))


def test_a_block_mask_hides_a_division_by_zero():
    z, v = randn(6), randn(6)
    keep = torch.tensor([[False, True], [True, False]])
    terms = v / (LazyTensor(z)[:, None] - z)
    dense = (v / (z[:, None] - z)).where(keep.repeat_interleave(3, 0).repeat_interleave(3, 1), 0)
    assert_close(terms.where(lazyops.block_mask([0, 3, 6], keep=keep), 0).sum(1), dense.sum(1))


def test_a_pair_takes_no_needless_work():
    def loops(formula):
        return re.findall(r"for j in tl\.range.*?\n        acc \+=", formula.source(), re.DOTALL)

    x, z = (LazyTensor(torch.empty(50_000, dtype=dtype)) for dtype in (torch.float32, C64))
    (loop,) = loops(torch.exp(-2j * x[:, None] * x).matmul(z, lazy=True))
    assert [loop.count(each) for each in ("exp", "sin(", "cos(", " * ")] == [0, 1, 1, 6]
    quotients = (z / (z[:, None] - z)).sum(1, lazy=True)
    (loop,) = loops(quotients)
    assert loop.count(" / ") == 1
    with lazyops.options(backend="triton"):
        assert kernels(quotients) == ["pack", "pairwise", "merge", "elementwise"]


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z < 1,
        lambda z: z.real > 1j,
        lambda z: z.floor(),
        lambda z: z.sign(),
        lambda z: z.clamp(min=0),
        lambda z: z.max(),
        lambda z: z.argmin(0),
        lambda z: z.topk(1),
        lambda z: z.sort(),
        lambda z: z[0].amin(),
        lambda z: z.prod(),
        lambda z: z.cumprod(0),
        lambda z: z.cummax(0),
        lambda z: z.logsumexp(0),
        lambda z: z.softmax(0),
        lambda z: z.div(2, rounding_mode="trunc"),
        lambda z: z[z],
        lambda z: z.real.imag,
        lambda z: z.real.masked_fill(z.real > 0, 1j),
        lambda z: z.real.half() * 1j,
        lambda z: z @ z.real,
        lambda z: torch.polar(z, z),
        lambda z: lazyops.associative_scan(torch.mul, z, 0),
        lambda z: lazyops.associative_scan(lambda a, b: (a * 1j + b).real, z.real, 0),
        lambda z: lazyops.kernels.Kernel(lambda x, y: (x * y).sum(-1) * 1j).lazy(*[torch.ones(2, 2)] * 2),
    ],
)
def test_what_needs_real_numbers_says_so(use):
    with pytest.raises(DTypeError, match="complex"):
        use(LazyTensor(randn(3)))


def test_a_real_kernel_may_pass_through_complex_numbers():
    kernel, x = lazyops.kernels.Kernel(lambda x, y: torch.exp(1j * (x * y).sum(-1)).real), torch.rand(9, 2)
    assert_close(lazyops.kernels.Streamed(devices="cpu").mmv(kernel, x, x, x), (x @ x.T).cos() @ x)


def test_other_mistakes():
    z = LazyTensor(randn(3, 3))
    with pytest.raises(TypeError, match=r"cdist.*real numbers alone"):
        torch.cdist(z, z)
    with pytest.raises(ShapeError, match=r"\(3, 3\) must have size 2"):
        torch.view_as_complex(z.real)
    with pytest.raises(ValueError, match="complex"):
        z.to_sympy()
    with pytest.warns(UserWarning, match="discards the imaginary part"):
        assert_close(z.double().materialize(), z.real.materialize())
