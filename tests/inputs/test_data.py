"""Tensors and arrays in every form give what dense torch gives for their values."""

import itertools
import operator
import warnings

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import lazyops
from lazyops import LazyTensor
from tests.inputs import forms
from tests.inputs.entry_points import DATA, ENTRY_POINTS, FORMULAS, gaussian
from tests.oracle import assert_same, evaluated

FORMS = forms.ARRAYS | forms.TENSORS


def assert_close(actual, expected):
    actual = torch.from_numpy(actual) if isinstance(actual, np.ndarray) else evaluated(actual)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_data_in_any_form_gives_the_dense_result_and_is_left_alone(name, form):
    entry = ENTRY_POINTS[name]
    given = [FORMS[form](each) for each in entry.arguments()]
    assert_close(entry.ours(*given), entry.dense(*entry.arguments()))
    assert [each.tolist() for each in given] == [each.tolist() for each in entry.arguments()]


@pytest.mark.parametrize("form", ["backwards", "big-endian", "unaligned", "record field", "uint16"])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_follows_updates_of_any_array(name, form):
    entry = FORMULAS[name]
    given = [FORMS[form](torch.zeros_like(each)) for each in entry.arguments()]
    formula = entry.ours(*given)
    formula.materialize()
    for array, values in zip(given, entry.arguments(), strict=True):
        array[...] = values.numpy()
    assert_close(formula, entry.dense(*entry.arguments()))


@pytest.mark.parametrize("form", FORMS)
def test_kernels_read_any_layout(form):
    x = DATA["x"].float().repeat(7, 11)
    with lazyops.options(backend="c"):
        lazy = LazyTensor(FORMS[form](x))
        torch.testing.assert_close((lazy.sum(0), lazy.cumsum(1)), (x.sum(0), x.cumsum(1)))


@pytest.mark.parametrize("dtype", ["<f8", ">f8", np.uint16])
def test_repeated_elements_are_not_copied(dtype):
    line = np.arange(10**6).astype(dtype)
    for huge in (np.broadcast_to(line, (10**6, 10**6)), sliding_window_view(line, 5 * 10**5)[::2, ::-1]):
        assert LazyTensor(huge)[-2:, 7:10].materialize().tolist() == huge[-2:, 7:10].tolist()
    rows, _ = np.broadcast_arrays(line[:3], np.ones((2, 1)))  # NumPy warns if asked whether it is writable
    assert LazyTensor(rows).sum(0).tolist() == [0, 2, 4]


@pytest.mark.parametrize("form", ["big-endian", "record field", "uint16"])
def test_an_empty_array(form):
    assert LazyTensor(FORMS[form](torch.zeros(0, 3).long())).sum(0).tolist() == [0, 0, 0]


def test_a_reversed_axis_of_size_one():
    row = np.array([[1.0, 2.0]])[::-1]
    assert LazyTensor(row).sum(0).tolist() == lazyops.keops.numpy.Vj(row).sum(1)[0].tolist() == [1, 2]


def test_a_gradient_has_the_values_that_its_forward_pass_copied():
    array, weights = np.ones(3, ">f4"), torch.ones(3, requires_grad=True)
    terms = LazyTensor(weights) * array
    first = terms.sum()
    array[:] = 2
    (first + terms.sum()).backward()
    assert weights.grad.tolist() == [3, 3, 3]


@pytest.mark.parametrize("form", ["backwards", "big-endian", "uint16"])
def test_a_fused_function_reads_an_array_when_torch_would(form):
    index = FORMS[form](DATA["index"])

    def picked(x):
        rows = x.exp()[index, :]
        index[:] = 1
        return rows

    assert_close(lazyops.fuse(picked)(DATA["x"]), DATA["x"].exp()[DATA["index"]])


@pytest.mark.parametrize("combine", [operator.mul, operator.pow, operator.floordiv, lambda x, a: a / x])
def test_a_fused_operator_with_an_array_has_the_undecorated_dtype(combine):
    def function(x):
        return combine(x.exp(), np.array([1, 2, 3]))

    x = DATA["x"].float()
    warnings.filterwarnings("ignore", "__array_wrap__")  # NumPy's, which comes undecorated too
    torch.testing.assert_close(lazyops.fuse(function)(x), function(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("dtype", "held_as"), [(np.uint16, torch.int32), (np.uint32, torch.int64), (np.uint64, torch.int64)]
)
def test_unsigned_arrays_keep_their_values(dtype, held_as):
    largest = min(np.iinfo(dtype).max, 2**63 - 1)
    assert_same(LazyTensor(np.array([0, largest], dtype)), torch.tensor([0, largest], dtype=held_as))


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(DTYPES, 2)), ids=str)
def test_an_array_promotes_as_a_tensor_does(first, second):
    a, b = torch.tensor([0, 100, 3]).to(first), torch.tensor([120, 0, 7]).to(second)
    for other in (b, b[0]):
        assert_same(other.numpy() * LazyTensor(a), other * a)
    if torch.bool not in (first, second):
        assert_same(LazyTensor(a).add(b.numpy(), alpha=3), a.add(b, alpha=3))


def test_kernels_promote_mixed_dtypes():
    x, y, v = DATA["x"].half(), DATA["y"].float().numpy(), DATA["v"]
    expected = gaussian(x.double(), torch.from_numpy(y).double()) @ v
    assert_close(lazyops.kernels.Gaussian().mmv(x, y, v), expected)


REFUSED = {
    "sparse": (torch.Tensor.to_sparse, "dense"),
    "complex": (lambda x: x + 1j, "(?i)complex"),
    "complex array": (lambda x: x.numpy() + 1j, "(?i)complex"),
    "meta": (lambda x: x.to("meta"), "meta"),
    "masked": (lambda x: np.ma.masked_array(x.numpy(), True), "mask|NaN"),
    "strings": (lambda x: np.full(x.shape, "a"), "<U1"),
}


TAKING_COMPLEX = ("LazyTensor", "left operand")
OF_REALS = ("from_sympy", "lazy scan", "Kernel.lazy", "mmv", "Streamed", "cg", "Falkon")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        (name, form)
        for form in REFUSED
        for name in (OF_REALS if "complex" in form else TAKING_COMPLEX + OF_REALS)
    ],
)
def test_what_cannot_be_read_is_named(name, form):
    entry, (convert, cause) = ENTRY_POINTS[name], REFUSED[form]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        evaluated(entry.ours(*(convert(x) if x.is_floating_point() else x for x in entry.arguments())))


def test_a_uint64_beyond_int64_is_refused():
    with pytest.raises(ValueError, match=f"cannot hold its value {2**63}"):
        LazyTensor(np.array([1, 2**63], np.uint64)).sum()
