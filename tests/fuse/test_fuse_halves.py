"""A float16 or bfloat16 value has one value, whether it is looked at, stored or neither."""

import math

import pytest
import torch
from torch.testing import assert_close

from lazyops import LazyTensor, fuse
from lazyops._frontends.fuse import loops
from tests.conftest import without_interpreter

pytestmark = [
    pytest.mark.usefixtures("any_backend"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16]),
]

SMALL = {"product": lambda x: x * 1.37, "chain": lambda x: ((x * 1.37 + 0.25) * x).abs() / 7}
PAIRS = {"pairs": lambda x: x[:, :1] * x[:, 1] * 1.37, "contraction": lambda x: x @ x.flip(0).T / 3}
TESTS = [
    lambda s, m: s == m,
    lambda s, m: s >= m,
    lambda s, m: s - m == 0,
    lambda s, m: ~(s < m),
    lambda s, m: s + -m == 0,
    lambda s, m: s / m == 1,
    lambda s, m: s.float() == m.float(),
    lambda s, m: s == m.float(),
    lambda s, m: torch.isclose(s, m, rtol=0, atol=0),
]


# These may round neighbours to the same value.
MERGING = [lambda s, m: s * 3 == m * 3, lambda s, m: (s * 0.7 + 1) / 3 >= (m * 0.7 + 1) / 3]


def winners(make, look):
    def function(x):
        s = make(x)
        m = s.amax(1, keepdim=True)
        look(s, m)
        return torch.stack([test(s, m).sum(1) for test in (*TESTS, *MERGING)])

    return function


@pytest.mark.parametrize("make", [*SMALL.values(), *PAIRS.values()], ids=[*SMALL, *PAIRS])
@without_interpreter
def test_looking_changes_no_comparison(target, dtype, make, monkeypatch):
    monkeypatch.setattr(loops, "MIN_OPERATIONS", math.inf)  # or torch would run so many small operations
    x = (torch.rand(300, 8) + 0.5).to(dtype)
    unseen = fuse(winners(make, lambda s, m: None))(x)
    assert (unseen >= 1).all() and (unseen[: len(TESTS)] == unseen[0]).all()
    for look in (lambda s, m: m.tolist(), lambda s, m: s[0].tolist(), lambda s, m: m.sum().item()):
        assert torch.equal(fuse(winners(make, look))(x), unseen)


@pytest.mark.parametrize("make", SMALL.values(), ids=SMALL)
def test_values_that_could_be_stored_are_rounded_as_in_torch(dtype, make):
    def function(x):
        s = make(x)
        s += x
        return s, s > 0.4, s.floor(), s.argmax(1), (s * 9).long()

    x = torch.randn(300, 8).to(dtype)
    assert_close(fuse(function)(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("make", [*SMALL.values(), PAIRS["pairs"]])
def test_a_lazy_tensor_compares_as_it_would_once_stored(target, dtype, make):
    s = make(LazyTensor(torch.randn(300, 8).to(dtype)))
    stored, best = s.materialize(), s.amax(1, keepdim=True)
    assert torch.equal((s == best).sum(1), (stored == best).sum(1)) and (s == stored).all()
    large = s * (torch.finfo(dtype).max / 2)
    assert torch.equal(large.isinf().sum(1), large.materialize().isinf().sum(1))
