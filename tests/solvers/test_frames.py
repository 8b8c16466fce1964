"""Falkon on data frames: a column counts by its values and its label, never by its encoding or place."""

import datetime
import decimal
import pickle

import numpy as np
import pytest
import torch

from lazyops.kernels import Gaussian
from lazyops.solvers import Falkon

pd = pytest.importorskip("pandas")
pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("error::UserWarning")]

N = 12
X = np.random.default_rng(0).normal(size=(N, 3))
Y = np.stack([np.sin(X[:, 0]), 5 * X[:, 1] * X[:, 2]], 1)
COUNTS = np.arange(N) % 4
DAYS = np.arange(N).astype("datetime64[D]")
LABELS = {
    "names": ["a", "b", "c"],
    "integers": [0, 1, 2],
    "mixed": ["a", 0, 1],
    "floats": [400.0, 450.5, 500.0],
    "levels": [("a", 1), ("a", 2), ("b", 1)],
}


def model(**settings):
    return Falkon(Gaussian(2.0), 1e-2, 5, random_state=0, **settings)


def beside_numbers(column):
    return pd.DataFrame({"a": X[:, 0], "odd": column, "c": X[:, 2]})


def arrow(values, kind):
    pa = pytest.importorskip("pyarrow")
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).cast(kind)))


NO_NUMBERS = {
    "seconds": lambda: DAYS.astype("datetime64[s]"),
    "nanoseconds": lambda: DAYS.astype("datetime64[ns]"),
    "zoned": lambda: pd.date_range("2020", periods=N, tz="UTC"),
    "durations": lambda: DAYS - DAYS[0],
    "periods": lambda: pd.period_range("2020-01", periods=N, freq="M"),
    "intervals": lambda: pd.interval_range(0, N),
    "categories": lambda: pd.Categorical(["low", "high"] * (N // 2)),
    "categories of dates": lambda: pd.Categorical(DAYS.astype("datetime64[s]")),
    "text": lambda: pd.array(["1.5"] * (N - 1) + ["many"], dtype="string"),
    "Python's dates": lambda: DAYS.tolist(),
    "times of day": lambda: [datetime.time(hour) for hour in range(N)],
    "a date among numbers": lambda: pd.Series([1.0] * (N - 1) + [np.datetime64(5, "ns")], dtype=object),
    "a duration among numbers": lambda: pd.Series([1.0] * (N - 1) + [np.timedelta64(5, "ns")], dtype=object),
    "complex": lambda: X[:, 1] + 1j,
    "complex among numbers": lambda: pd.Series([1.0] * (N - 1) + [np.complex64(1j)], dtype=object),
    "lists": lambda: [[1.0, 2.0]] * N,
    "Arrow's dates": lambda: arrow(DAYS, "date32"),
    "Arrow's durations": lambda: arrow(COUNTS, "duration[s]"),
}


@pytest.mark.parametrize("kind", NO_NUMBERS)
def test_a_column_that_holds_no_numbers_is_named_wherever_it_is_passed(kind):
    frame, fitted = beside_numbers(NO_NUMBERS[kind]()), model().fit(X, X)
    for name, use in [
        ("X", lambda: model().fit(frame, Y)),
        ("y", lambda: model().fit(X, frame)),
        ("centers", lambda: model(centers=frame).fit(X, Y)),
        ("X", lambda: fitted.predict(frame)),
        ("X", lambda: fitted.score(frame, X)),
        ("y", lambda: fitted.score(X, frame)),
    ]:
        with pytest.raises(
            (TypeError, ValueError), match=f"{name} must hold .*numbers, but its column 'odd'"
        ):
            use()
    for use in (lambda odd: model().fit(X, odd), lambda odd: fitted.score(X, X, sample_weight=odd)):
        for odd in (frame["odd"], frame["odd"].to_numpy(object), frame[["odd"]]):
            with pytest.raises((TypeError, ValueError), match=r"must hold .*numbers"):
                use(odd)


NUMBERS = {
    **{name: lambda name=name: pd.array(COUNTS, dtype=name) for name in ("Int8", "UInt64", "Float64")},
    "categories": lambda: pd.Categorical(COUNTS, categories=[3, 1, 0, 2]),
    "objects": lambda: pd.Series(COUNTS.tolist(), dtype=object),
    "decimals": lambda: [decimal.Decimal(int(count)) for count in COUNTS],
    "text": lambda: pd.array(COUNTS.astype(str), dtype="string"),
    "Arrow's integers": lambda: arrow(COUNTS, "int16"),
    "Arrow's floats": lambda: arrow(COUNTS, "float64"),
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_numbers_in_any_dtype_give_the_clean_model_and_a_missing_one_is_nan(kind):
    frame, clean = beside_numbers(NUMBERS[kind]()), beside_numbers(COUNTS).to_numpy()
    expected = model().fit(clean, clean[:, 1]).predict(clean)
    np.testing.assert_allclose(model().fit(frame, frame["odd"]).predict(frame), expected, rtol=1e-9)
    frame.loc[7, "odd"] = None
    for x, y in ((frame, Y), (X, frame["odd"])):
        with pytest.raises(ValueError, match="contains NaN or infinity, first in row 7"):
            model().fit(x, y)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("other", [X[:, 1].astype(np.float32), COUNTS > 1, COUNTS.astype(np.int8)])
def test_nullable_columns_keep_the_dtype_of_the_clean_frame(backend, other):
    pytest.importorskip("pyarrow" if backend == "pyarrow" else "numpy")
    clean = beside_numbers(other).astype({"a": np.float32, "c": np.float32})
    actual, expected = (
        model().fit(x, Y).predict(x) for x in (clean.convert_dtypes(dtype_backend=backend), clean)
    )
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("library", "constructor"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_frames_of_other_libraries(library, constructor):
    frame = getattr(pytest.importorskip(library), constructor)
    columns = dict(zip("abc", X.T.copy(), strict=True))
    fitted = model(centers=frame(dict(reversed(columns.items())))).fit(frame(columns), Y)
    np.testing.assert_array_equal(fitted.centers_, X)
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(frame(dict(reversed(columns.items()))))
    for odd in (DAYS, (DAYS - DAYS[0]).astype("timedelta64[ms]")):
        with pytest.raises(TypeError, match="its column 'b'"):
            fitted.predict(frame(columns | {"b": odd}))


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_in_another_order_are_matched_or_refused_also_after_saving(labels, tmp_path):
    x, y = pd.DataFrame(X, columns=pd.Index(labels)), pd.DataFrame(Y, columns=pd.Index(labels[:2]))
    moved = x.iloc[:, [2, 0, 1]]
    clean, fitted = model(centers=X[:4]).fit(X, Y), model(centers=moved[:4]).fit(x, y)
    fitted.save(tmp_path / "model")
    for each in (fitted, Falkon.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(each.centers_, X[:4])
        np.testing.assert_allclose(each.predict(x), clean.predict(X))
        assert each.score(x, y.iloc[:, ::-1]) == pytest.approx(clean.score(X, Y))
        assert hasattr(each, "feature_names_in_") == hasattr(fitted, "feature_names_in_")
        for use in (each.predict, lambda x, each=each: each.score(x, y)):
            with pytest.raises(ValueError, match="feature names should match"):
                use(moved)
    np.testing.assert_array_equal(Falkon.load(tmp_path / "model").fit(x, y).centers_, X[:4])


@pytest.mark.parametrize("labels", [["a", "b", "d"], ["b", "a", 0], ["a", "a", "b"], ["a", "b"]])
def test_other_names_are_refused(labels):
    x, other = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(X[:, : len(labels)], columns=labels)
    with pytest.raises(ValueError, match=r"centers must have the columns of X, \['a', 'b', 'c'\]"):
        model(centers=other).fit(x, Y)
    with pytest.raises(ValueError, match="feature names should match"):
        model().fit(x, Y).predict(other)
    with pytest.raises(ValueError, match=r"y must have the columns|y has shape"):
        model().fit(x, x).score(x, other)


def test_columns_without_names_go_by_position():
    named, numbered = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(X, columns=[1, 2, 3])
    expected = model(centers=X).fit(X, Y).predict(X)
    for first, second in [(named, X), (X, named), (named, pd.DataFrame(X)), (numbered, pd.DataFrame(X))]:
        np.testing.assert_allclose(model(centers=second).fit(first, Y).predict(second), expected)


def test_a_kernel_takes_no_frame():
    with pytest.raises(TypeError, match="x2 must be a tensor or a NumPy array, not DataFrame"):
        Gaussian()(torch.from_numpy(X), beside_numbers(DAYS))
