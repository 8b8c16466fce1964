"""Odd operands and bad arguments under `fuse`: torch's value, or an error of the class of torch's."""

import operator
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lazyops import LazyTensor, fuse

pytestmark = pytest.mark.usefixtures("any_backend")

SMALL, PAIRWISE = 5, 160
INTERNAL = re.compile("Deferred|Expression|Viewable|Reducible|Scannable|Pending|Node")
BINARY = [
    getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "pow", "eq", "ne", "imul", "iadd")
]  # fmt: skip


def weights(x):
    return (-torch.cdist(x, x)).exp()


def error_of(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    assert not INTERNAL.search(str(caught.value))
    return caught.value


@pytest.mark.parametrize("numbers", [(2.0, 3.0), (7, 2), (True, 2.5), (np.float32(2), 3), (1j, 2)])
@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "div",
        "true_divide",
        "floor_divide",
        "multiply",
        "subtract",
        "divide",
        "pow",
        "rsub",
    ],
)
def test_a_function_of_numbers_alone_is_torchs(name, numbers):
    def function(x):
        return x * getattr(torch, name)(*numbers)

    x = torch.rand(3)
    try:
        expected = function(x)
    except (TypeError, RuntimeError) as error:
        assert isinstance(error_of(fuse(function), x), type(error))
    else:
        assert_close(fuse(function)(x), expected)


def test_numbers_alone_with_keywords_or_a_condition():
    def function(x):
        scaled = torch.add(1, other=2.0, alpha=3) * torch.div(input=7, other=2, rounding_mode="floor")
        return torch.where(x > 0.5, 1.0, 2) * scaled

    x = torch.rand(9)
    assert_close(fuse(function)(x), function(x))


COMPLEX = {
    "number": lambda n: 2j,
    "NumPy's": lambda n: np.complex128(1 + 2j),
    "no dimensions": lambda n: torch.tensor(1 - 1j),
    "vector": lambda n: torch.arange(1, n + 1) * 1j,
}


@pytest.mark.parametrize("kind", COMPLEX)
@pytest.mark.parametrize("op", BINARY)
def test_a_complex_operand_gives_the_value(op, kind):
    for is_first in (False, True) if kind != "NumPy's" else (False,):

        def function(x, is_first=is_first):
            pair = weights(x), COMPLEX[kind](len(x))
            return op(*(pair[::-1] if is_first else pair)).sum(1)

        x = torch.rand(SMALL, 3)
        try:
            expected = function(x)
        except RuntimeError:
            assert isinstance(error_of(fuse(function), x), RuntimeError)
            continue
        assert_close(fuse(function)(x), expected)
        if op not in (operator.imul, operator.iadd):
            x = torch.rand(PAIRWISE, 3, dtype=torch.float64)
            assert_close(fuse(function)(x), function(x), rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda k, z: k.to(torch.complex64) @ z,
        lambda k, z: torch.where(k > 0.5, k, z),
        lambda k, z: torch.einsum("ij,j->ij", k, z),
        lambda k, z: k.sum(1, dtype=torch.complex64),
        lambda k, z: torch.cat([k, z[None]]),
    ],
)
def test_other_uses_of_complex_numbers(use):
    def function(x):
        return use(weights(x), COMPLEX["vector"](len(x))).sum()

    x = torch.rand(SMALL, 3)
    assert_close(fuse(function)(x), function(x))
    x = torch.rand(PAIRWISE, 3)
    assert_close(fuse(function)(x), function(x))


@pytest.mark.parametrize("kind", COMPLEX)
@pytest.mark.parametrize("op", BINARY[:-2])
def test_a_lazy_tensor_takes_a_complex_operand(op, kind):
    x, z = torch.rand(3), COMPLEX[kind](3)
    same = complex(z) if kind == "NumPy's" else z
    assert_close(op(LazyTensor(x), z).materialize(), op(x, same))
    assert_close(op(z, LazyTensor(x)).materialize(), op(same, x))


MISTAKES = {
    "a matrix to fill with": lambda k: k.masked_fill(k > 0.5, k[0]),
    "a matrix to fill with, in place": lambda k: k.masked_fill_(k > 0.5, torch.ones(1)),
    "a mask of floats": lambda k: k.masked_fill(k, 0.0),
    "a negative rtol": lambda k: torch.isclose(k, k, rtol=-1.0),
    "a negative atol": lambda k: k.isclose(k, atol=-1.0),
    "a product of two dtypes": lambda k: k @ k[0].double(),
    "an einsum of two dtypes": lambda k: torch.einsum("ij,j->i", k, k[0].double()),
    "an addmm of two dtypes": lambda k: torch.addmm(k[0].double(), k, k),
    "a lerp of two dtypes": lambda k: k.lerp(k.double(), 0.5),
    "a chain of products of two dtypes": lambda k: torch.einsum("ij,jk,k->i", k, k.double(), k[0]),
    "a float alpha for a slice of integers": lambda k: k.long()[1:].add_(1, alpha=1.0),
    "topk of bools": lambda k: (k > 0.5).topk(3).values,
    "a positive bool": lambda k: +(k > 0.5),
    "channels that a matrix lacks": lambda k: k.contiguous(memory_format=torch.channels_last),
    "a float alpha for integers": lambda k: k.long().add(1, alpha=0.5),
    "and of floats": lambda k: k & k,
    "or with a number first": lambda k: 1 | k,
    "a difference of bools": lambda k: (k > 0) - (k > 1),
    "a negative power of integers": lambda k: k.long() ** -1,
    "argmax of bools": lambda k: (k > 0.5).argmax(1),
    "gelu of integers": lambda k: F.gelu(k.long()),
    "softmax of integers": lambda k: k.long().softmax(1),
    "an index of bytes": lambda k: k.gather(1, torch.zeros(1, 1, dtype=torch.uint8)),
    "an index out of range": lambda k: k.gather(1, torch.tensor([[1000]])),
    "a label out of range": lambda k: F.one_hot(k.argmax(1), 2),
    "probabilities of another shape": lambda k: F.cross_entropy(k, k[:1]),
    "an operand that is no number": lambda k: k * None,
    "an attribute that tensors lack": lambda k: k.lazy,
}


@pytest.mark.parametrize("n", [SMALL, PAIRWISE])
@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_an_error_of_torchs_class(mistake, n):
    def function(x):
        return mistake(weights(x)).sum()

    x = torch.rand(n, 3)
    assert isinstance(error_of(fuse(function), x), type(error_of(function, x)))


ODD_BUT_RIGHT = {
    "an alpha of 1 for integers": lambda k: (9.5 * k).long().add(1, alpha=1),
    "an integer alpha for bools": lambda k: (k > 0.7).add(k < 0.4, alpha=2),
    "a clamp of bools": lambda k: (k > 0.7).clamp(k < 0.4),
    "a lerp of bytes": lambda k: torch.lerp(*(x.to(torch.uint8) for x in (k > 0.7, k < 0.4)), k[0, 1]),
    "more of the top than a miniature has": lambda k: k.topk(k=5).values,
    "probabilities, beside a negative ignore_index": lambda k: F.cross_entropy(k, k, reduction="none")[None],
}


@pytest.mark.parametrize("use", ODD_BUT_RIGHT.values(), ids=ODD_BUT_RIGHT)
def test_what_torch_takes_is_not_refused(use):
    def function(x):
        result = use(weights(x))
        return result.sum(1), result[:1, :1]

    x = torch.rand(PAIRWISE, 3, dtype=torch.float64)
    assert_close(fuse(function)(x), function(x))


def test_a_power_of_bools_is_torchs():
    flags = torch.tensor([True, False])
    assert_close(fuse(lambda x: (~x) ** True)(flags), ~flags)


@pytest.mark.parametrize(
    "mistake",
    [lambda k: k.sum(0, wrong=1), lambda k: k.flip(), lambda k: k.exp(1), lambda k: k.narrow(0, k[0], 1)],
)
def test_no_message_names_an_internal_class(mistake):
    x = torch.rand(PAIRWISE, 3)
    error_of(fuse(lambda x: mistake(weights(x)).tolist()), x)
    error_of(lambda: mistake(LazyTensor(x)).tolist())


def test_an_empty_vector_among_the_pieces_gets_its_gradient():
    def function(empty, x):
        return torch.cat([empty, weights(x)]).sum()

    inputs = (
        torch.empty(0, requires_grad=True),
        torch.rand(PAIRWISE, 3, dtype=torch.float64, requires_grad=True),
    )
    assert_close(*(torch.autograd.grad(each(*inputs), inputs) for each in (fuse(function), function)))
