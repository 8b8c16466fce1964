import warnings

import pytest
import torch

import lazyops
from lazyops import DeviceError, DTypeError, LazyTensor, ShapeError

X = LazyTensor(torch.ones(2, 3))
INDEX = torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: X + torch.ones(4), ShapeError, r"\(2, 3\) and \(4,\)"),
        (lambda: torch.ones(5, 1, 2) * X, ShapeError, r"\(5, 1, 2\) and \(2, 3\)"),
        (lambda: torch.ones(2, 3) * LazyTensor(torch.ones(3, device="meta")), DeviceError, "cpu.*meta"),
        (lambda: torch.ones(3, dtype=torch.bool) - X, DTypeError, r"torch.bool \(3,\).*\(2, 3\)"),
        (lambda: torch.where(X > 0, X, torch.ones(2)), ShapeError, r"\(2, 3\) and \(2,\)"),
        (lambda: X.sqdist(torch.ones(2, 4)), ShapeError, r"sqdist.*\(2, 3\) and \(2, 4\)"),
        (lambda: X @ torch.ones(1, 3), ShapeError, r"\(2, 3\) and \(1, 3\)"),
        (lambda: X[None].expand(4, 2, 3) @ torch.ones(5, 3, 1), ShapeError, r"\(4, 2, 3\) and \(5, 3, 1\)"),
        (lambda: X @ torch.ones(3).double(), DTypeError, r"float32 \(2, 3\) and torch.float64 \(3,\)"),
        (lambda: X & X, DTypeError, r"float32 \(2, 3\)"),
        (lambda: X.long() ** -1, DTypeError, "negative powers"),
        (lambda: X.where(X, 0), DTypeError, r"must be bool.*\(2, 3\)"),
        (lambda: X.to(torch.complex32), DTypeError, "complex32"),
        (lambda: X.to("meta"), DeviceError, "cannot move"),
        (lambda: X.sum(2), IndexError, r"dim 2 .*\(2, 3\)"),
        (lambda: X.argmax(-3, lazy=True), IndexError, r"dim -3 .*\(2, 3\)"),
        (lambda: X.cumsum(5), IndexError, r"dim 5 .*\(2, 3\)"),
        (lambda: X.argmin((0, 1)), TypeError, "must be an int"),
        (lambda: X.max(1.0), TypeError, "must be an int"),
        (lambda: X.sum((1, -1)), ShapeError, "twice"),
        (lambda: X.max(X), TypeError, "maximum"),
        (lambda: X.sum(dim=0, axis=1), TypeError, "two names"),
        (lambda: X.exp(2), TypeError, "LazyTensor.exp"),
        (lambda: X.to(torch.uint8).clamp(0, 256), DTypeError, "256 .*uint8"),
        (lambda: X.int().masked_fill(X > 0, -(2**40)), DTypeError, "overflow"),
        (lambda: X.sum(0, 1), TypeError, "as a tuple"),
        (lambda: X[2], IndexError, r"index 2 .*\(2, 3\)"),
        (lambda: X[0, 0, 0], IndexError, r"too many indices .*\(2, 3\)"),
        (lambda: X[::-1], ValueError, "flip"),
        (lambda: X["a"], IndexError, "not str"),
        (lambda: X[torch.ones(2)], DTypeError, r"integer.*\(2, 3\)"),
        (lambda: X[INDEX, INDEX[:1].repeat(3)], IndexError, r"\(2,\) and \(3,\).*\(2, 3\)"),
        (lambda: X[torch.ones(3, dtype=torch.bool)], IndexError, r"\(3,\).*\(2, 3\)"),
        (lambda: X[:0][INDEX], IndexError, "empty"),
        (lambda: X.gather(0, INDEX), ShapeError, r"\(2,\).*\(2, 3\)"),
        (lambda: X.gather(1, INDEX.expand(3, 2)), ShapeError, r"\(3, 2\).*\(2, 3\)"),
        (lambda: X.take_along_dim(INDEX.expand(3, 2), 1), ShapeError, r"\(2, 3\).*\(3, 2\)"),
        (lambda: X.permute(0), ShapeError, r"\(2, 3\)"),
        (lambda: X.expand(4, 3), ShapeError, r"\(2, 3\).*\(4, 3\)"),
        (lambda: X[(None,) * 15], ShapeError, "limit is 16"),
        (lambda: LazyTensor([1, 2]), TypeError, "not list"),
        (lambda: LazyTensor(torch.ones(2, dtype=torch.uint16)), DTypeError, "uint16"),
        (lambda: LazyTensor(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: bool(X > 0), TypeError, "truth value"),
        (lambda: torch.linalg.inv(X), TypeError, "inv.*materialize"),
        (lambda: lazyops.arange(-1), ShapeError, "-1"),
        (lambda: lazyops.options(backend="cuda"), ValueError, "'triton', 'c' or 'torch', not 'cuda'"),
        (lambda: lazyops.options(precision="high"), ValueError, "'accurate' or 'fast'"),
        (lambda: X.source("ptx"), ValueError, "'triton', 'c' or 'torch'"),
    ],
)
def test_a_mistake_is_named_and_the_next_call_works(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
    assert X.sum() == 6


def test_a_result_that_cannot_fit(target):
    x = LazyTensor(torch.ones(10**6, 1))
    with pytest.raises(lazyops.ResultTooLargeError, match=r"\(1000000, 1000000\).*3\.638 TiB.*lazy=True"):
        (x[:, None] - x).sum(-1)
    assert x[:10].sum() == 10


def test_a_large_last_axis_reduction_warns_once(monkeypatch, empty_cache):
    monkeypatch.setattr("lazyops._evaluation.evaluate.LARGE_RESULT_BYTES", 2**20)
    x = LazyTensor(torch.ones(1000, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (x[:, None] - x).sum(-1)
        x[:, None].sqdist(x).materialize()
    (warning,) = caught
    assert warning.category is lazyops.LargeResultWarning and warning.filename == __file__
    assert "(1000, 1000)" in str(warning.message) and "lazy=True" in str(warning.message)


def test_an_input_that_changed_shape():
    x = torch.ones(4)
    expression = LazyTensor(x) + 1
    x.resize_(2)
    with pytest.raises(ShapeError, match=r"\(4,\).*\(2,\)"):
        expression.sum()
