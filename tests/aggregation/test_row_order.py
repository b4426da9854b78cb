"""Expressions follow `on=` and `order=`, and no later row changes a window."""

import warnings
from itertools import cycle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

rng = np.random.default_rng(0)
SORTED = pl.DataFrame(
    {
        "g": np.repeat([0, 1], 30),
        "day": np.arange(60),
        "y": rng.normal(size=60),
        "x": rng.normal(size=60),
    }
)
PERMUTATION = rng.permutation(60)

WINDOW_METHODS = {
    "rolling": lambda df, pred, **options: df.fit.rolling("y", pred, window=5, **options),
    "expanding": lambda df, pred, **options: df.fit.expanding("y", pred, **options),
    "rolling_ols": lambda df, pred, **options: df.fit.rolling_ols("y", pred, window=5, **options),
}
SEGMENT_METHODS = {
    "naive_scale": lambda df, pred, by: df.fit.naive_scale(pred, on="day", by=by),
    "compare": lambda df, pred, by: df.fit.compare("y", "x", baseline=pred, order="day", by=by),
}
# Each pair is a polars expression and its pandas equivalent.
CAUSAL = {
    "shift": (lambda y: y.shift(2, fill_value=0), lambda y: y.shift(2, fill_value=0)),
    "diff": (lambda y: (2 * y.diff()).abs() + y, lambda y: (2 * y.diff()).abs() + y),
    "cumulative": (lambda y: y.cum_sum().shift(), lambda y: y.cumsum().shift()),
    "fill": (lambda y: y.shift().forward_fill(), lambda y: y.shift().ffill()),
    "rolling": (
        lambda y: y.rolling_quantile(0.5, window_size=3),
        lambda y: y.rolling(3).quantile(0.5),
    ),
    "ewm": (lambda y: y.ewm_mean(span=3), lambda y: y.ewm(span=3).mean()),
}
NON_CAUSAL = {
    "mean": (lambda y: y - y.mean(), lambda y: y - y.mean()),
    "nested": (lambda y: (y / y.max()).shift(), lambda y: (y / y.max()).shift()),
    "fill_value": (lambda y: y.shift(fill_value=y.mean()), lambda y: y.shift().fillna(y.mean())),
    "lead": (lambda y: y.shift(-1), lambda y: y.shift(periods=-1)),
    "rank": (lambda y: y.rank(), lambda y: y.rank()),
    "backward_fill": (lambda y: y.backward_fill(), lambda y: y.bfill()),
    "reverse": (lambda y: y.cum_sum(reverse=True), lambda y: y.pipe(np.flip)),
    "centered": (
        lambda y: y.rolling_mean(3, center=True),
        lambda y: y.rolling(3, center=True).mean(),
    ),
}
with warnings.catch_warnings(action="ignore", category=pl.exceptions.UnstableWarning):
    ROLLING_BY_DAY, ROLLING_BY_GROUP = (pl.col("y").rolling_mean_by(c, "3i") for c in ("day", "g"))


def build_expression(backend, builders):
    if backend.kind != "pandas":
        return builders[0](pl.col("y"))
    if not hasattr(pd, "col"):
        pytest.skip("pd.col needs pandas 3")
    return builders[1](pd.col("y"))


def add_predictor(builders, by):
    """Evaluate the polars expression on the sorted frame, as the column "p"."""
    expression = builders[0](pl.col("y"))
    return SORTED.with_columns(p=expression.over(by) if by else expression)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(("name", "method_name"), list(zip(CAUSAL, cycle(WINDOW_METHODS))))
def test_window_evaluates_expression_in_on_order(backend, method_name, name, by):
    method = WINDOW_METHODS[method_name]
    expression = build_expression(backend, CAUSAL[name])
    actual = backend.to_polars(method(backend(SORTED[PERMUTATION]), expression, on="day", by=by))
    expected = method(add_predictor(CAUSAL[name], by), "p", on="day", by=by)[PERMUTATION]
    np.testing.assert_allclose(actual.to_numpy(), expected.to_numpy(), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("builders", [CAUSAL["diff"], NON_CAUSAL["nested"]])
@pytest.mark.parametrize("method", SEGMENT_METHODS.values(), ids=SEGMENT_METHODS)
def test_segment_method_evaluates_expression_in_time_order(backend, method, builders, by):
    actual = backend.to_polars(
        method(backend(SORTED[PERMUTATION]), build_expression(backend, builders), by)
    )
    assert_frame_equal(
        actual, backend.to_polars(method(backend(add_predictor(builders, by)), "p", by))
    )


@pytest.mark.parametrize(("name", "method_name"), list(zip(NON_CAUSAL, cycle(WINDOW_METHODS))))
def test_window_rejects_expression_that_reads_later_rows(backend, method_name, name):
    method = WINDOW_METHODS[method_name]
    expression = build_expression(backend, NON_CAUSAL[name])
    with pytest.raises(ValueError, match="may read later rows"):
        method(backend(SORTED), expression)
    with pytest.raises(ValueError, match="may read later rows"):
        method(backend(SORTED), "x", weights=expression.abs(), on="day", by="g")


def test_tied_times_keep_frame_order(backend):
    frame = pl.DataFrame({"day": [2, 1] * 50, "y": np.arange(100.0)})
    expression = build_expression(backend, (lambda y: y.shift(),) * 2)
    actual = backend(frame).fit.rolling("y", expression, window=1, on="day", metrics="mae")
    assert backend.to_polars(actual)["mae"].to_list() == [99, None] + [2] * 98


def test_on_may_be_an_expression(backend):
    on = build_expression(backend, (lambda y: y.rank(),) * 2)
    pred = build_expression(backend, CAUSAL["shift"])
    actual, expected = (
        backend.to_polars(backend(SORTED).fit.expanding("y", pred, on=column, by="g"))
        for column in (on, "y")
    )
    assert_frame_equal(actual, expected)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "expression",
    [
        pl.col("y").shift().over("g"),
        pl.col("y").shift().over("g", order_by="day"),
        ROLLING_BY_DAY,
        pl.int_range(pl.len()),
    ],
    ids=str,
)
def test_polars_window_expression_follows_on(expression, by):
    frame = SORTED.with_columns(p=expression.over(by) if by else expression)
    expected = frame.fit.expanding("y", "p", on="day", by=by)[PERMUTATION]
    for shuffled in (SORTED[PERMUTATION], SORTED[PERMUTATION].lazy()):
        actual = shuffled.fit.expanding("y", expression, on="day", by=by)
        assert_frame_equal(actual.lazy().collect(), expected)


@pytest.mark.parametrize(
    "expression",
    [
        pl.col("y").shift().over("g", order_by="x"),
        pl.col("y").shift().over("g", order_by="day", descending=True),
        pl.col("y").mean().over("g"),
        ROLLING_BY_GROUP,
    ],
    ids=str,
)
def test_polars_window_expression_in_another_order_is_rejected(expression):
    with pytest.raises(ValueError, match="may read later rows"):
        SORTED.fit.expanding("y", expression, on="day")


def test_polars_sum_of_many_lags_is_accepted():
    expression = sum(pl.col("y").shift(lag, fill_value=0) for lag in range(1, 101))
    actual = SORTED.reverse().fit.expanding("y", expression, on="day")
    expected = SORTED.with_columns(p=expression).fit.expanding("y", "p", on="day")
    assert_frame_equal(actual.reverse(), expected)


def test_series_inside_sorted_polars_expression_is_rejected():
    baseline = pl.col("y").shift() + SORTED["x"]
    with pytest.raises(TypeError, match="holds a Series"):
        SORTED.reverse().fit.compare("y", "x", baseline=baseline, order="day")


@pytest.mark.skipif(not hasattr(pd, "col"), reason="pd.col needs pandas 3")
def test_series_inside_pandas_expression_stays_with_its_row():
    frame = SORTED[PERMUTATION].to_pandas().set_axis(PERMUTATION)
    actual = frame.groupby("g").fit.expanding("y", pd.col("y").shift() + frame["x"], on="day")
    frame["p"] = frame.sort_index().groupby("g")["y"].shift() + frame["x"]
    pd.testing.assert_frame_equal(actual, frame.fit.expanding("y", "p", on="day", by="g"))


def test_rolling_ols_is_undefined_until_the_window_is_full(backend):
    frame = SORTED.head(12).with_columns(x=pl.when(pl.col("day") >= 2).then("x"))

    def count_undefined(**options):
        result = backend(frame).fit.rolling_ols("y", "x", window=6, **options)
        return backend.to_polars(result)["r2"].null_count()

    assert count_undefined() == 2 + 5
    assert count_undefined(min_rows=3) == 2 + 2


@pytest.mark.parametrize(
    ("lags", "is_defined"), [(11, True), (12, False), (52, False), (10**30, False)]
)
def test_hac_and_compare_need_two_lag_windows(backend, lags, is_defined):
    frame, options = backend(SORTED.head(24).with_columns(zero=0)), {"order": "day", "lags": lags}
    coefficients = backend.to_polars(frame.fit.ols("y ~ x").coefficients(errors="HAC", **options))
    comparison = backend.to_polars(frame.fit.compare("y", "x", baseline="zero", **options))
    assert coefficients["estimate"].null_count() == 0
    assert coefficients["std_error"].is_not_null().to_list() == [is_defined] * 2
    assert comparison["p_value"].is_not_null().item() == is_defined


def test_hac_errors_do_not_depend_on_row_order(backend):
    actual, expected = (
        backend.to_polars(
            backend(frame).fit.ols("y ~ x", by="g").coefficients(errors="HAC", order="day")
        )
        for frame in (SORTED[PERMUTATION], SORTED)
    )
    assert_frame_equal(actual, expected)
