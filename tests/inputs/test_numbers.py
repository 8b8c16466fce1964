"""NumPy scalars, values with no dimensions and NumPy's keywords mean what Python's numbers and torch's do."""

import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F

import lazyops
from lazyops import LazyTensor, kernels, solvers
from lazyops.keops import torch as keops
from tests.inputs.entry_points import DATA, GAUSSIAN, gaussian
from tests.oracle import evaluated

# Longer than an int8 counts, and with too many pairs for a fused function to hand them to torch.
ROWS, COLUMNS = torch.linspace(0.1, 2, 130).double()[:, None], torch.linspace(0, 3, 140).double().cos()
PAIRS = ROWS * COLUMNS
ZEROS = torch.zeros(130, 2, dtype=torch.int64)


def assert_close(actual, expected):
    parts = actual if isinstance(actual, tuple) else (actual,)
    wanted = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(tuple(map(evaluated, parts)), tuple(wanted), equal_nan=True)


def check(formula, number):
    """On a LazyTensor and under `fuse`, against dense torch with Python's numbers."""
    expected = formula(PAIRS, lambda value: value)
    assert_close(formula(LazyTensor(ROWS) * COLUMNS, number), expected)
    assert_close(lazyops.fuse(lambda rows: formula(rows * COLUMNS, number))(ROWS), expected)


WITH_INTEGERS = {
    "sum": lambda x, n: x.sum((n(0), n(1))),
    "any": lambda x, n: (x > 1).any(n(1)),
    "norm": lambda x, n: x.norm(n(3), n(1)),
    "topk": lambda x, n: x.topk(n(3), n(1)),
    "max": lambda x, n: torch.max(x, dim=n(1)),
    "cumsum": lambda x, n: x.cumsum(n(1)),
    "subscript": lambda x, n: x[n(1) : n(100) : n(3), n(2)],
    "flip": lambda x, n: torch.flip(x, [n(1)]),
    "narrow": lambda x, n: x.narrow(n(1), n(100), n(30)),
    "diagonal": lambda x, n: x.diagonal(n(3)),
    "reshape": lambda x, n: x.reshape(n(65), n(70), n(4)),
    "tile": lambda x, n: torch.tile(x[:1], (n(2),)),
    "split": lambda x, n: torch.split(x, [n(100), n(40)], n(1)),
    "chunk": lambda x, n: torch.chunk(x, n(2), n(1)),
    "roll": lambda x, n: torch.roll(x, (n(100),), (n(1),)),
    "alpha": lambda x, n: x.add(n(100), alpha=n(3)),
    "left operand": lambda x, n: n(3) - x.int(),
}
WITH_FLOATS = {
    "left operand": lambda x, n: n(0.5) * x.float(),
    "power": lambda x, n: x.abs() ** n(1.5),
    "norm": lambda x, n: x.norm(n(1.5), 1),
    "var": lambda x, n: x.var(1, correction=n(0.5)),
    "alpha": lambda x, n: x.add(0.1, alpha=n(0.75)),
    "clamp": lambda x, n: x.float().clamp(n(0.5)),
}
WITH_NUMPY_SCALARS = {
    "repeat_interleave": lambda x, n: torch.repeat_interleave(x, n(2), n(1)),
    "roll": lambda x, n: torch.roll(x, n(100), n(1)),
    "cdist": lambda x, n: torch.cdist(x, x[:2], n(1)),
    "logit": lambda x, n: torch.logit(x, n(2**-12)),
    "normalize": lambda x, n: F.normalize(x, n(1.5), n(1)),
    "an integer and a float": lambda x, n: x.int() * n(0.5),
    "a list": lambda x, n: x[[n(1), n(2)]],
}


@pytest.mark.parametrize("number", [np.int8, np.uint64, torch.tensor])
@pytest.mark.parametrize("name", WITH_INTEGERS)
def test_integers(name, number):
    check(WITH_INTEGERS[name], number)


@pytest.mark.parametrize("number", [np.float16, np.float64])
@pytest.mark.parametrize("name", WITH_FLOATS)
def test_floats(name, number):
    check(WITH_FLOATS[name], number)


@pytest.mark.parametrize("number", [np.array, lambda value: torch.tensor(value).double()])
@pytest.mark.parametrize("name", WITH_FLOATS)
def test_floats_with_no_dimensions(name, number):
    assert_close(WITH_FLOATS[name](LazyTensor(PAIRS), number), WITH_FLOATS[name](PAIRS, float))


@pytest.mark.parametrize("name", WITH_NUMPY_SCALARS)
def test_numpy_scalars_do_not_compute_in_their_own_dtype(name):
    check(WITH_NUMPY_SCALARS[name], lambda value: (np.int8 if isinstance(value, int) else np.float16)(value))


def test_fused_factories_take_numpy_numbers():
    def made(x, n):
        ramp = torch.arange(n(1), n(100), n(2)).sum() + torch.zeros_like(x, dtype=float)
        return (ramp + torch.full((n(1),), n(2))).sum(1), torch.eye(n(100)).sum()

    expected = made(PAIRS, int)
    assert_close(lazyops.fuse(lambda rows: made(rows * COLUMNS, np.int8))(ROWS), expected)


def test_a_setting_that_needs_a_gradient_is_refused():
    with pytest.raises(TypeError, match="gets no gradient"):
        LazyTensor(PAIRS).norm(torch.tensor(1.5, requires_grad=True))


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("number", [np.float64(0.1), np.float32(0.1), np.uint64(3), np.True_, np.array(0.1)])
def test_numpy_scalars_reach_kernels_exactly(backend, number):
    with lazyops.options(backend=backend):
        assert torch.equal((number * LazyTensor(COLUMNS)).materialize(), number.item() * COLUMNS)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.sum(axis=1, keepdims=True),
        lambda x: torch.mean(x, axis=(0, 1), keepdims=True),
        lambda x: torch.max(x, axis=1, keepdims=True),
        lambda x: x.cumsum(axis=1),
        lambda x: x.unsqueeze(axis=1).squeeze(axis=1).narrow(axis=1, start=1, length=x.size(axis=0)),
        lambda x: x.select(axis=1, index=2)[:2].unbind(axis=0),
        lambda x: x.gather(axis=1, index=ZEROS).index_select(axis=1, index=ZEROS[0]),
        lambda x: x.take_along_dim(ZEROS, axis=1),
        lambda x: torch.stack([x, x], axis=1),
        lambda x: x.reshape(torch.Size([70, 260])).permute(torch.Size([1, 0])).sum(torch.Size([1])),
        lambda x: x.float().sum(1, dtype=float),
        lambda x: x.to(int),
    ],
)
def test_the_other_spellings_that_torch_takes(formula):
    check(lambda x, _: formula(x), None)


def test_spellings_from_numpy():
    x = LazyTensor(PAIRS)
    assert_close(lazyops.cat([PAIRS, x], axis=1), torch.cat([PAIRS, PAIRS], 1))
    assert_close(lazyops.stack([PAIRS, x], axis=2), torch.stack([PAIRS, PAIRS], 2))
    assert_close(lazyops.associative_scan(torch.add, x, axis=np.int8(1)), PAIRS.cumsum(1))
    assert_close(x.reshape(np.array([70, 260])).to(np.float32), PAIRS.reshape(70, 260).float())
    assert_close(x.sum(1, keepdims=np.True_, dtype=np.dtype("f4")), PAIRS.sum(1, True, dtype=torch.float32))
    assert_close(lazyops.arange(np.uint8(200), dtype=np.int32), torch.arange(200, dtype=torch.int32))


@pytest.mark.parametrize("number", [np.float16, np.array, torch.tensor])
def test_settings_of_kernels_and_solvers(number):
    x, y, v, a = (DATA[name] for name in "xyva")

    def results(n):
        ready = kernels.Matern(n(1.5), n(2.5)), kernels.Laplacian(n(1.5), n(1.5)), kernels.Polynomial(n(2.0))
        whole = int if n is float else np.int8 if n is np.float16 else n
        model = solvers.Falkon(
            kernels.Gaussian(n(1.5)), n(0.125), whole(3), max_iter=whole(9), random_state=np.int8(1)
        )
        return (
            *(kernel.mmv(x, y, v) for kernel in ready),
            solvers.cg(a, v, tol=n(2**-10), max_iter=whole(9))[0],
            model.fit(y, v).predict(x),
            kernels.Streamed(n(2.0**15), "cpu").mmv(kernels.Linear(), x, y, v),
            lazyops.from_sympy(sympy.Symbol("s") * sympy.Symbol("t"), s=x, t=n(1.5)).materialize(),
        )

    assert_close(results(number), results(float))


@pytest.mark.parametrize(("whole", "real"), [(np.int8, np.float32), (np.int64, np.float64)])
def test_keops_takes_numpy_scalars(whole, real):
    x, y, v = (DATA[name] for name in "xyv")
    x_i, y_j = keops.LazyTensor(x, axis=whole(0)), keops.Vj(y)
    gaps = (x[:, None] - y)[..., -1].abs()
    lazy = real(0.5) * (x_i - y_j)[whole(-1)].abs() ** whole(3)
    assert_close(lazy.Kmin(whole(2), dim=whole(1)), (0.5 * gaps**3).topk(2, 1, False).values)
    scaled = keops.Genred(f"p * {GAUSSIAN[0]}", [*GAUSSIAN[1], "p = Pm(1)"], axis=whole(1))
    assert_close(scaled(x, y, v, real(0.5)), 0.5 * gaussian(x, y) @ v)
    assert_close(keops.Vj(whole(0), whole(3)).sum(whole(1))(y), y.sum(0, True))
