"""Filters and computed keys on a state, and reading several state files."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import needs_pandas_col

import fitexpr as fx

DAY, START = pl.col("day"), date(2027, 1, 1)
RNG = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {
        "day": [START + timedelta(i // 20) for i in range(400)],
        "g": RNG.choice(["a", "b", None], 400).tolist(),
        "k": RNG.integers(0, 5, 400),
        **dict(zip("ypq", RNG.normal(size=(3, 400)), strict=True)),
    }
)
METRICS = {"metrics": ["n", "mae", "r2"]}

# A lazy frame gives the same state as an eager one.
on_each_library = pytest.mark.parametrize("backend", ["pandas", "polars"], indirect=True)


def summarize(backend, state, **options):
    table = state.summary(**options, **METRICS)
    table = backend.to_polars(table) if backend.kind == "pandas" else table
    return table.with_columns(pl.selectors.datetime().cast(pl.Date))


def compute_state(backend, **options):
    return backend(ROWS).fit.moments("y", ["q", "p"], by=["day", "g", "k"], **options)


@pytest.mark.parametrize(
    ("conditions", "values", "rows"),
    [
        ([DAY.dt.day() > 7, pl.col("g") != "a"], {}, (DAY.dt.day() > 7) & (pl.col("g") == "b")),
        ([DAY.max() == DAY], {"g": "a"}, (DAY.dt.day() == 20) & (pl.col("g") == "a")),
        ([], {"g": None, "day": START}, (DAY == START) & pl.col("g").is_null()),
        ([lambda keys: keys["k"] > 2], {}, pl.col("k") > 2),
    ],
)
@on_each_library
def test_filtered_state_matches_filtered_rows(backend, conditions, values, rows):
    actual = summarize(backend, compute_state(backend).filter(*conditions, **values), by="k")
    assert_frame_equal(actual, ROWS.filter(rows).fit.summary("y", ["q", "p"], by="k", **METRICS))


@on_each_library
def test_empty_state_adds(backend):
    state = compute_state(backend)
    empty = state.filter(k=9)
    assert len(empty) == 0
    assert_frame_equal(summarize(backend, empty + state, by="k"), summarize(backend, state, by="k"))


@pytest.mark.parametrize(
    "keys",
    [
        {"by": ["g", DAY.dt.truncate("1w").alias("week")]},
        {"by": "g", "across": DAY.dt.week().alias("week")},
        {"by": DAY.dt.truncate("1w"), "totals": True},
    ],
)
@on_each_library
def test_summary_by_computed_keys_matches_rows(backend, keys):
    expected = ROWS.fit.summary("y", ["q", "p"], **keys, **METRICS)
    assert_frame_equal(summarize(backend, compute_state(backend), **keys), expected)


@on_each_library
def test_summary_by_bins_keeps_slices(backend):
    actual = summarize(
        backend, compute_state(backend, slices="g").filter(g="a"), by=fx.bins("k", [2])
    )
    options = {"by": fx.bins("k", [2]), "slices": "g", **METRICS}
    expected = ROWS.filter(g="a").fit.summary("y", ["q", "p"], **options)
    assert_frame_equal(actual.cast({"k": str}), expected.cast({"k": str}))


@needs_pandas_col
def test_pandas_expressions_and_functions_compute_keys():
    df = ROWS.to_pandas()
    state = df.fit.moments("y", "p", by=["day", "k"]).filter(pd.col("day") >= "2027-01-10")
    rows = df[df["day"] >= "2027-01-10"]
    expected = rows.fit.summary("y", "p", by=rows["day"].dt.to_period("W"))
    for by in (pd.col("day").dt.to_period("W"), lambda keys: keys["day"].dt.to_period("W")):
        pd.testing.assert_frame_equal(state.summary(by=by), expected)


@pytest.mark.parametrize(
    ("conditions", "values", "error", "message"),
    [
        ([], {}, TypeError, "needs a condition"),
        ([pl.col("k")], {}, TypeError, "true or false"),
        ([], {"dya": 1}, ValueError, "did you mean 'day'"),
        ([], {"k": [1, 2]}, TypeError, "takes one value"),
    ],
)
@on_each_library
def test_invalid_filter_raises(backend, conditions, values, error, message):
    with pytest.raises(error, match=f"(?i){message}"):
        compute_state(backend).filter(*conditions, **values)


@on_each_library
def test_list_or_glob_of_files_is_summed(backend, tmp_path):
    paths = [tmp_path / f"{day}.parquet" for day in ROWS["day"].unique()]
    for path, rows in zip(paths, ROWS.partition_by("day"), strict=True):
        backend(rows).fit.moments("y", ["q", "p"], by=["day", "g", "k"]).write_parquet(path)
    for argument in (paths, tmp_path / "*.parquet", str(tmp_path / "2027-01-??.parquet")):
        assert_frame_equal(
            summarize(backend, fx.read_moments(argument)),
            summarize(backend, compute_state(backend)),
        )
    with pytest.raises(ValueError, match="given 2 times"):
        fx.read_moments([paths[0], tmp_path / "*"])
    with pytest.raises(FileNotFoundError, match="2026"):
        fx.read_moments(tmp_path / "2026-*")
    with pytest.raises(ValueError, match="empty"):
        fx.read_moments([])
    ROWS.fit.moments("y", "p").write_parquet(tmp_path / "other[1].parquet")
    assert len(fx.read_moments(tmp_path / "other[1].parquet")) == 1
    with pytest.raises(ValueError, match=r"other\[1\].parquet: these states do not match"):
        fx.read_moments(tmp_path / "*")


def test_pandas_key_is_compared_in_its_zone_and_type():
    times = pd.date_range("2027-03-01", periods=3, tz="+05:30")
    df = pd.DataFrame({"t": times, "f": [1, 2, np.nan], "y": 0, "p": [1, 2, 3]})
    state = df.fit.moments("y", "p", by=["t", "f"])
    for value in (date(2027, 3, 2), "2027-03-02", times[1].tz_convert("UTC")):
        assert state.filter(t=value).summary(metrics="mae")["mae"].tolist() == [2]
    assert len(state.filter(f=np.nan)) == len(state.filter(pl.col("f") > 1)) == 1
    with pytest.raises(TypeError, match="holds values such as"):
        state.filter(f="1")
    with pytest.raises(TypeError, match="polars has no time zone"):
        state.summary(by=pl.col("t").dt.day())
