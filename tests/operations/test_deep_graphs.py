"""Nothing that is done to a formula recurses through it."""

import copy
import io
import pickle
import weakref

import pytest
import torch

from lazyops import LazyTensor
from lazyops.keops.torch import LazyTensor as KeOpsTensor
from tests.oracle import assert_accurate

pytestmark = pytest.mark.usefixtures("any_backend")


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 2": lambda value: pickle.loads(pickle.dumps(value, 2)),
    "torch.save": through_torch_save,
    "deepcopy": copy.deepcopy,
}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


def repeated(step, value, times):
    for _ in range(times):
        value = step(value)
    return value


def diamond(x):
    """As a tree, a chain of these would be exponentially large."""
    return x.sin().maximum(x.cos())


@each_copy
def test_a_copy_of_a_deep_formula_has_its_value(copied):
    x = torch.rand(3, dtype=torch.float64)
    deep = repeated(diamond, LazyTensor(x), 750)
    assert_accurate(copied(deep), repeated(diamond, x, 750), torch.float64)
    assert_accurate(copied(deep.sum(0, lazy=True)), repeated(diamond, x, 750).sum(), torch.float64)


@pytest.mark.parametrize("name", ["pickle", "deepcopy"])
def test_formulas_that_are_copied_together_go_on_sharing(name):
    x = torch.rand(3, dtype=torch.float64)
    short = repeated(torch.sin, LazyTensor(x), 14_999)
    long, short, data = COPIES[name]([short.cos(), short, x])
    assert long._node.operands == (short._node,)
    data.mul_(2)
    assert_accurate(long, repeated(torch.sin, 2 * x, 14_999).cos(), torch.float64)


@each_copy
def test_a_copy_of_a_deep_keops_formula_has_its_value(copied):
    x = torch.rand(4, 1, dtype=torch.float64)
    deep = repeated(lambda a: a.sin(), KeOpsTensor(x[:, None]) * KeOpsTensor(x[None]), 1500)
    expected = repeated(torch.sin, x * x.T, 1500).sum(1, keepdim=True)
    assert_accurate(copied(deep).sum(1), expected, torch.float64)
    assert_accurate(copied(deep.sum(1, call=False))(), expected, torch.float64)
    deeper = repeated(lambda a: a + a, deep, 13_500)
    first, second = copied([deeper, deep])
    assert repeated(lambda term: term.operands[1], first._term, 13_500) is second._term


def test_a_subclass_is_copied_with_its_attributes():
    class Named(LazyTensor):
        pass

    original = Named(torch.ones(3))
    original.name = ["ones"]
    for twin in (copy.copy(original), copy.deepcopy(original)):
        assert (type(twin), twin.name, twin.sum().item()) == (Named, ["ones"], 3)


@pytest.mark.parametrize("step", [torch.sin, lambda a: a.flip(0), lambda a: a[None].sum(0, lazy=True)])
def test_a_deep_formula_can_be_inspected(step):
    deep = repeated(step, LazyTensor(torch.rand(3)), 1200) * 2
    assert "cannot" not in repr(deep) and "kernels" in deep.explain() and deep.signature()
    deep._repr_latex_()
    try:
        deep.to_sympy()
    except ValueError as error:
        assert "too large for sympy" in str(error)


@pytest.mark.parametrize("kind", [LazyTensor, KeOpsTensor])
def test_a_deep_formula_is_freed(kind):
    x = torch.rand(3, 1, 1)
    deep, alive = repeated(lambda a: a.sin(), kind(x), 100_000), weakref.ref(x)
    del x, deep
    assert alive() is None
