"""Least squares over rolling and expanding windows."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal, assert_series_equal
from statsmodels.regression.rolling import RollingWLS
from support.interfaces import make_frame
from support.regression_cases import generate_mixed_frame, iter_segments

MIXED = generate_mixed_frame()


@pytest.mark.parametrize(
    ("backend", "window", "weights"),
    [("pandas", 8, None), ("polars", 50, "w"), ("lazy", None, None), ("polars", None, "w")],
    indirect=["backend"],
)
def test_windows_match_statsmodels(backend, window, weights):
    data = MIXED.with_columns(t=np.random.default_rng(0).permutation(MIXED.height))
    result = backend(data).fit.rolling_ols(
        "y ~ x + log(p)", window=window, on="t", by="g", weights=weights, min_rows=5
    )
    table = backend.to_polars(result)
    terms = ["intercept", "x", "log(p)"]
    error_columns = [f"{term}_se" for term in terms]
    assert table.columns == ["n", "n_missing", *terms, *error_columns, "r2", "forecast"]
    table = table.with_columns(data["g", "t"]).sort("t")
    for g, rows in iter_segments(data.sort("t")):
        x = sm.add_constant(np.c_[rows["x"], np.log(rows["p"])])
        w = rows["w"].to_numpy() if weights else None
        peer_model = RollingWLS(
            rows["y"].to_numpy(), x, window, weights=w, min_nobs=5, expanding=True
        )
        peer = peer_model.fit(reset=1)
        forecasts = np.append(np.nan, (peer.params[:-1] * x[1:]).sum(axis=1))
        expected = np.c_[peer.params, peer.bse, peer.rsquared, forecasts]
        actual = table.filter(g=g)[:, "intercept":"forecast"]
        np.testing.assert_allclose(actual[5:], expected[5:], 1e-8)


def generate_irregular_series(offset):
    """Return rows with tied dates, zero weights, and constant, missing, infinite and huge `x`."""
    row_count = 90
    rng = np.random.default_rng(1)
    days = np.sort(rng.integers(0, 130, row_count))
    x = rng.normal(size=row_count)
    x[30:40] = 2
    x[[12, 60, 61]] = [np.nan, np.inf, 1e12]
    y = rng.normal(size=row_count)
    w = rng.choice([0, 1, 1, 5.0], row_count)
    return make_frame(x=x + offset, z=rng.normal(size=row_count), y=y, w=w).with_columns(
        t=pl.Series([date(2026, 1, 1) + timedelta(int(day)) for day in days]),
        row=pl.int_range(row_count),
    )


def expand_windows(data, window):
    """Return a copy of the rows of each window, numbered by the column `window_index`."""
    if isinstance(window, int):
        windows = data.rolling("row", period=f"{window}i")
    else:
        windows = data.rolling("t", period=window or "9y")
    members = windows.agg(member="row").select("member").with_row_index("window_index")
    members = members.explode("member", empty_as_null=False)
    return data[members["member"]].with_columns(members["window_index"])


@pytest.mark.parametrize(
    ("window", "intercept", "missing"),
    [
        (5, True, "drop"),
        (5, False, "propagate"),
        ("9d", True, "propagate"),
        ("9d", False, "drop"),
        ("1mo", True, "drop"),
        ("1mo", False, "propagate"),
        (None, True, "propagate"),
        (None, False, "drop"),
    ],
)
def test_each_window_matches_separate_fit(window, intercept, missing, monkeypatch):
    monkeypatch.setattr("fitexpr.regression.rolling.BLOCK_SLOTS", 100)
    data = generate_irregular_series(offset=1e6 if intercept else 0)
    options = {"weights": "w", "intercept": intercept, "missing": missing}
    actual = data.fit.rolling_ols("y", ["x", "z"], window=window, on="t", min_rows=1, **options)
    model = expand_windows(data, window).fit.ols("y", ["x", "z"], by="window_index", **options)
    summary = model.summary()
    assert_frame_equal(actual["n", "n_missing"], summary["n", "n_missing"])
    has_fit = summary["n"] >= 2 + intercept
    assert has_fit.any()
    assert actual.filter(~has_fit)["r2"].is_null().all()

    expected_columns = {"r2": summary["r2"]}
    for (term,), rows in model.coefficients().group_by("term"):
        expected_columns |= {term: rows["estimate"], f"{term}_se": rows["std_error"]}
    expected = pl.DataFrame(expected_columns).filter(has_fit)
    actual_fits = actual[expected.columns].filter(has_fit)
    assert_frame_equal(actual_fits, expected, rel_tol=1e-9, abs_tol=1e-13)

    dates = data["t"].to_numpy()
    previous_windows = pl.Series(np.searchsorted(dates, dates) - 1)
    previous_windows = previous_windows.set(~has_fit.gather(previous_windows), -1)
    forecasts = model.predict(data.with_columns(window_index=previous_windows))
    assert_series_equal(actual["forecast"], forecasts, check_names=False, rel_tol=1e-9)


def test_outlier_does_not_affect_later_windows(backend):
    def fit_windows(data):
        return backend.to_polars(backend(data).fit.rolling_ols("y", "x", window=20))

    with_outliers = MIXED.with_columns(
        MIXED["x"].clone().scatter(3, 1e150), MIXED["y"].clone().scatter(9, np.inf)
    )
    assert fit_windows(with_outliers)[30:].equals(fit_windows(MIXED)[30:])


@pytest.mark.parametrize("window", [None, 70_000])
def test_long_window_spans_row_ranges_of_threads(window):
    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    data = make_frame(x=x, y=y)
    actual = data.fit.rolling_ols("y", "x", window=window)["intercept", "x"].row(-1)
    expected = data.tail(window or data.height).fit.ols("y", "x").coefficients()["estimate"]
    np.testing.assert_allclose(actual, expected, 1e-10)


def test_rows_dropped_by_groupby_have_empty_windows():
    data = make_frame(g=[1, None, 1, 1], x=[0, 5, 1, 2], y=[0, 5, 2, 5])
    df = data.to_pandas().set_axis(list("abcd"))
    table = df.groupby("g").fit.rolling_ols("y", "x", window=2, min_rows=2)
    assert table["n"].to_dict() == {"a": 1, "b": 0, "c": 2, "d": 2}
    assert table["x"].fillna(-1).tolist() == [-1, -1, 2, 3]


def test_term_keeps_name_that_clashes_with_result_column():
    table = MIXED.rename({"x": "n"}).fit.rolling_ols("y", "n", window=9)
    assert (table["n_fit"][-1], table["n"].dtype) == (9, pl.Float64)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("y ~ a", TypeError, "is a factor"),
        ("y ~ x | a", ValueError, "cannot absorb"),
        ("y ~ center(x)", ValueError, "later ones too"),
        ("y ~ x + z + p", ValueError, "cannot determine 4 terms"),
    ],
)
def test_unsupported_formula_raises(backend, formula, error, message):
    with pytest.raises(error, match=message):
        backend(MIXED).fit.rolling_ols(formula, window=3)
