"""Missing, infinite, mistyped and misaligned inputs behave the same on every interface."""

from datetime import date, timedelta
from decimal import Decimal
from math import inf, nan

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.interfaces import (
    IN_MEMORY_INTERFACES,
    UNGROUPED_INTERFACES,
    call_lazy_by,
    call_lazy_frame,
    call_pandas_fit_agg,
    make_frame,
)

import fitexpr as fx

VALID_COLUMNS = {"y": [1, 2, 3], "p": [1, 2, 4], "w": [2, 2, 2]}


def prepend_row(**row):
    """Return `VALID_COLUMNS` with `row` prepended. Its other values are 50."""
    return make_frame(
        **{name: [row.get(name, 50), *values] for name, values in VALID_COLUMNS.items()}
    )


@pytest.mark.parametrize("missing_value", [None, nan])
@pytest.mark.parametrize("column", ["y", "p", "w"])
def test_row_with_missing_value_is_excluded_from_all_sums(interface, column, missing_value):
    data = prepend_row(**{column: missing_value})
    for weights in [{"weights": "w"}] if column == "w" else [{"weights": "w"}, {}]:
        actual = [interface(data, name, pred="p", **weights) for name in ("n", "n_missing", "r2")]
        assert actual == pytest.approx([3, 1, 0.5])


def test_propagate_makes_metrics_undefined_but_keeps_counts(interface):
    actual = [
        interface(prepend_row(p=None), name, pred="p", missing="propagate")
        for name in ("n", "n_missing", "sst", "sse")
    ]
    assert actual == [3, 1, None, None]
    assert interface(
        make_frame(**VALID_COLUMNS), "r2", pred="p", missing="propagate"
    ) == pytest.approx(0.5)


def test_zero_weight_row_is_ignored(interface):
    data = prepend_row(y=inf, w=0)
    actual = [interface(data, name, pred="p", weights="w") for name in ("n", "n_missing", "r2")]
    assert actual == pytest.approx([3, 0, 0.5])


def test_group_with_only_zero_weights_is_listed_as_undefined(interface):
    data = make_frame(y=[1, 2], p=[1, 2], w=[0, 0])
    assert [interface(data, name, pred="p", weights="w") for name in ("n", "sse")] == [0, None]


@pytest.mark.parametrize("weight", [-1, inf, -inf])
def test_negative_or_infinite_weight_raises(interface, weight):
    is_wrapped = interface in (call_lazy_frame, call_lazy_by) and pl.__version__.startswith("1.")
    error = pl.exceptions.ComputeError if is_wrapped else ValueError
    with pytest.raises(error, match=r"weights.* must be finite and not negative"):
        interface(prepend_row(w=weight), "r2", pred="p", weights="w")


def test_weight_of_missing_row_is_not_validated(interface):
    assert interface(prepend_row(y=None, w=-1), "r2", pred="p", weights="w") == pytest.approx(0.5)


@pytest.mark.parametrize("interface", UNGROUPED_INTERFACES)
@pytest.mark.parametrize("weights", [{}, {"weights": "w"}])
def test_empty_input_has_zero_counts_and_undefined_metrics(interface, weights):
    data = make_frame(y=[], p=[], w=[])
    actual = [
        interface(data, name, pred="p", **weights) for name in ("n", "n_missing", "sse", "r2")
    ]
    assert actual == [0, 0, None, None]


@pytest.mark.parametrize("n_predictors", [2, 5])
def test_metrics_are_undefined_without_residual_degrees_of_freedom(interface, n_predictors):
    for name in ("adj_r2", "residual_se"):
        assert (
            interface(make_frame(**VALID_COLUMNS), name, pred="p", n_predictors=n_predictors)
            is None
        )


@pytest.mark.parametrize("weights", [{}, {"weights": "w"}])
def test_infinite_inputs_give_infinite_or_undefined_metrics(interface, weights):
    def compute_metrics(data, *names):
        return [interface(data, name, pred="p", **weights) for name in names]

    assert compute_metrics(prepend_row(p=-inf), "n", "sse", "ssr", "r2") == [4, inf, inf, -inf]
    assert compute_metrics(prepend_row(p=inf).reverse(), "sse", "cross_term") == [inf, -inf]
    assert compute_metrics(prepend_row(y=inf), "sst", "ssr", "r2", "sse") == [None, None, None, inf]
    assert compute_metrics(prepend_row(y=inf).reverse(), "sst", "r2") == [None, None]
    assert compute_metrics(prepend_row(y=inf).head(1), "sst") == [None]
    assert compute_metrics(prepend_row(y=inf, p=inf), "sse") == [None]
    assert compute_metrics(make_frame(y=[1, 1], p=[1, inf], w=[1, 1]), "r2") == [None]


@pytest.mark.parametrize(
    "dtype", [pl.Int8, pl.UInt16, pl.Int64, pl.UInt64, pl.Float32, pl.Decimal(10, 2)], ids=str
)
def test_narrow_dtypes_are_cast_before_arithmetic(interface, dtype):
    data = make_frame(y=[0, 100, 120], p=[120, 100, 0], w=[100, 100, 100]).cast(dtype)
    assert interface(data, "sse", pred="p") == pytest.approx(28800, rel=1e-15)
    assert interface(data, "sse", pred="p", weights="w") == pytest.approx(2880000, rel=1e-15)


def test_booleans_are_treated_as_numbers(interface):
    data = pl.DataFrame({"y": [True, False, True, None], "p": [True, True, True, True]})
    assert interface(data, "r2", pred="p") == pytest.approx(-0.5)


@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, 2, 4, None], "Int8"),
        pd.array([1, 2, 4, None], "Float32"),
        pd.array([1, 2, 4, None], "uint8[pyarrow]"),
        pd.array([1, 2, 4, None], "double[pyarrow]"),
        pd.arrays.SparseArray([1, 2, 4, nan]),
        np.array([Decimal(1), Decimal(2), Decimal(4), None]),
        np.array([1, 2.0, 4, pd.NA]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_pandas_extension_and_object_dtypes_are_accepted(values):
    df = pd.DataFrame({"y": [1, 2, 3, 100], "p": values, "g": 1})
    assert df.fit.r2("y", "p") == 0.5
    assert df.groupby("g").fit.agg(r2=fx.r2("y", "p"))["r2"].tolist() == pytest.approx([0.5])


@pytest.mark.parametrize(
    "values",
    [
        pl.Series(["1", "2", "3"]),
        pl.Series(["1", "2", "3"], dtype=pl.Categorical),
        pl.Series([date(2020, 1, 1)] * 3),
        pl.Series([timedelta(1)] * 3),
        pl.Series([[1], [2], [3]]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_non_numeric_dtype_error_names_column(interface, values):
    with pytest.raises(TypeError, match=r"(pred|column 'p') must hold numbers"):
        interface(make_frame(y=[1, 2, 3], p=values), "r2", pred="p")


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical([1, 2, 4]),
        pd.CategoricalIndex([1, 2, 4]),
        pd.date_range("2026", periods=3, tz="UTC"),
        pd.period_range("2026", periods=3, freq="D").array,
        pd.to_timedelta([1, 2, 4]).array,
        np.ma.array([1, 2, 4], "M8[ns]", mask=[0, 0, 1]),
        np.ma.array([1, 2, 4], "m8[ns]", mask=False),
        np.array([1, 2.0, np.timedelta64(4, "ns")], object),
    ],
    ids=lambda values: f"{type(values).__name__} {values.dtype}",
)
def test_non_numeric_arrays_are_rejected(values):
    data = make_frame(y=[1, 2, 3])
    is_factor = str(values.dtype) == "category"  # valid as a predictor, but not as weights
    predictor, weights = ("y", values) if is_factor else (values, None)
    for frame in (data, data.to_pandas()):
        with pytest.raises(TypeError, match="must hold numbers"):
            frame.fit.ols("y", [predictor], weights=weights)
    with pytest.raises(TypeError, match="must hold numbers"):
        fx.r2([1, 2, 3], values)


def test_object_predictor_may_mix_integers_and_floats():
    data = make_frame(y=[3, 6, 9])
    x = np.array([1, 2.5, 4], object)
    for frame in (data, data.to_pandas()):
        assert list(frame.fit.ols("y", [x]).coefficients()["estimate"]) == pytest.approx([1, 2])


@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, 2, 4, None], "Int8"),
        pd.Index([1, 2, 4, None], "Float64"),
        pd.Series([1, 2, 4, nan]).array,
        np.ma.array([[1], [2], [4], [9]], ">i4", mask=[0, 0, 0, 1]),
        np.ma.array([1.0, 2, 4, 9], mask=[0, 0, 0, 1]),
        np.array([True, Decimal(2), 4.0, None]),
    ],
    ids=lambda values: f"{type(values).__name__} {values.dtype}",
)
def test_numeric_arrays_align_by_position(values):
    y = pd.Series([1, 2, 3, 100], index=[3, 2, 1, 0], name="y")
    assert y.fit.r2(values) == y.to_frame().fit.r2("y", values) == 0.5
    assert make_frame(y=y.tolist()).fit.r2("y", values) == 0.5


@pytest.mark.parametrize(
    "key",
    [
        pd.Categorical(["a", "z", "a"], ["z", "a"]),
        pd.CategoricalIndex(["a", "z", "a"], ["z", "a"]),
        pd.array([2**60 + 1, None, 2**60], "Int64"),
        pd.DatetimeIndex(["2026", None, "2025"], tz="Europe/Berlin"),
    ],
    ids=lambda key: type(key).__name__,
)
def test_array_key_keeps_dtype(key):
    df = pd.DataFrame({"y": [1, 2, 3], "key": key})
    expected = df.fit.n("y", by="key").rename_axis(None)
    pd.testing.assert_series_equal(df.fit.n("y", by=key), expected)


def test_masked_array_key_keeps_dtype():
    data = make_frame(y=[1, 2, 3])
    ids = np.ma.array([2**60 + 1, 0, 2**60], mask=[0, 1, 0])
    assert data.fit.n("y", by=ids).rows() == [(2**60, 1), (2**60 + 1, 1), (None, 1)]
    days = np.ma.array([1, 0, 1], "M8[ns]", mask=[0, 1, 0])
    assert data.fit.n("y", by=days).dtypes[0] == pl.Datetime
    assert data.to_pandas().fit.n("y", by=days).index.tolist() == [pd.Timestamp(1), pd.NaT]


def test_all_null_string_column_is_missing_or_raises(interface):
    data = make_frame(y=[1, 2], p=pl.Series([None, None], dtype=pl.String))
    if interface in IN_MEMORY_INTERFACES:
        assert [interface(data, name, pred="p") for name in ("n", "n_missing")] == [0, 2]
    elif interface is not call_pandas_fit_agg:  # pandas 2 has no string dtype to check there
        with pytest.raises(TypeError, match="an empty column of a CSV file is read as text"):
            interface(data, "n", pred="p")


@pytest.mark.parametrize("interface", IN_MEMORY_INTERFACES)
def test_dtype_error_shows_non_numeric_value_in_column(interface):
    with pytest.raises(TypeError, match=r"must hold numbers.* such as 'n/a'"):
        interface(
            make_frame(y=[1, 2, 3], p=pl.Series(["n/a", None, "1.5"])).reverse(), "r2", pred="p"
        )


@pytest.mark.parametrize("values", [[1, "2", "?"], np.array([1.5, None, "?"]), ["1", "?", None]])
def test_dtype_error_shows_non_numeric_value_in_list(values):
    with pytest.raises(TypeError, match=r"such as '\?'"):
        fx.r2([1, 2, 3], values)


@pytest.mark.parametrize(
    "columns",
    [["y", "z"], [pl.col("y"), pl.col("z")], [pd.Series([1, 2])] * 2, [np.arange(2), np.arange(2)]],
)
def test_list_of_columns_is_rejected(columns):
    with pytest.raises(TypeError, match=r"truth .* a list of .* one at a time"):
        fx.r2(columns, [1, 2])
    with pytest.raises(TypeError, match=r"pred .* a list of .* one at a time"):
        pd.Series([1, 2]).fit.r2(columns)


def test_unknown_name_error_suggests_closest_match(backend):
    df = backend(make_frame(y=[1], pred=[1], store=[1]))
    with backend.raises(backend.column_error, match="unknown column 'prde'; did you mean 'pred'"):
        df.fit.r2("y", "prde")
    with backend.raises(backend.column_error, match="unknown column 'Store'; did you mean 'store'"):
        df.fit.r2("y", "pred", by="Store")
    with pytest.raises(ValueError, match="unknown metric 'rsme'; did you mean"):
        df.fit.summary("y", "pred", metrics=["rsme"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"metrics": ["adj_r2"]}, TypeError, "adj_r2 needs n_predictors="),
        ({"n_predictors": -1}, ValueError, "n_predictors must be a whole number"),
        ({"n_predictors": 1.5}, ValueError, "n_predictors must be a whole number"),
        ({"divisor": "rows"}, ValueError, "divisor must be one of 'weights', 'n'"),
        ({"missing": "skip"}, ValueError, "missing must be one of"),
        ({"metrics": []}, ValueError, "name at least one"),
        ({"metrics": ["r2", "r2"]}, ValueError, "'r2' occurs twice"),
        ({"divsor": "n"}, TypeError, "did you mean 'divisor'"),
        ({"by": ["n", "n"]}, ValueError, "'n' occurs twice"),
    ],
)
def test_invalid_options_are_rejected(backend, arguments, error, message):
    with pytest.raises(error, match=message):
        backend(make_frame(y=[1], p=[1], n=[1])).fit.summary("y", "p", **arguments)


def test_pandas_series_align_by_label():
    y = pd.Series([1, 2, 3], index=list("abc"))
    assert y.fit.r2(pd.Series([9, 4, 2, 1, 9], index=list("zcbaz"))) == 0.5
    with pytest.raises(ValueError, match=r"its index lacks \['c'\]"):
        y.fit.r2(pd.Series([1, 2, 4], index=list("abd")))
    with pytest.raises(ValueError, match="labels repeat"):
        y.fit.r2(pd.Series([1, 2, 4, 4], index=list("abcc")))


def test_multiindex_levels_align_by_name():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["a", "b"])
    y = pd.Series([1, 2, 3, 4], index, name="y")
    for reordered in (y.swaplevel(), y.swaplevel().sort_index(), y.rename_axis([None, None])[::-1]):
        assert y.fit.sse(reordered) == y.to_frame().fit.sse("y", reordered) == 0
    with pytest.raises(ValueError, match=r"has levels \['a', 'c'\], not \['a', 'b'\]"):
        y.fit.sse(y.rename_axis(["a", "c"]))


def test_equal_indexes_align_by_position():
    assert pd.Series([1, 2, 3], [0, 0, 1]).fit.r2(pd.Series([1, 2, 4], [0, 0, 1])) == 0.5


def test_arrays_are_not_broadcast():
    assert fx.r2(np.array([[1], [2], [3]]), [1, 2, 4]) == 0.5
    with pytest.raises(ValueError, match="pred has 1 rows where 3 are needed"):
        fx.r2([1, 2, 3], [1])
    with pytest.raises(ValueError, match=r"has shape \(3, 2\)"):
        fx.r2([1, 2, 3], np.ones((3, 2)))
    with pytest.raises(ValueError, match="must be one column"):
        fx.r2([1, 2, 3], 2.0)


def test_masked_and_strided_arrays_are_accepted():
    assert fx.r2(np.ma.array([1, 2, 3, 100], mask=[0, 0, 0, 1]), [1, 2, 4, 0]) == 0.5
    assert fx.r2(np.array([3.0, 0, 2, 0, 1])[::-2], np.array([1, 2, 4], ">f8")) == 0.5


def test_inputs_are_not_mutated():
    df = prepend_row(y=None).with_columns(g=pl.Series([None, 1, 1, 2])).to_pandas()
    before = df.copy(deep=True)
    df.fit.summary("y", "p", weights="w", by="g")
    df.groupby("g").fit.summary("y", "p", weights="w")
    pd.testing.assert_frame_equal(df, before)
