"""Rolling and expanding windows."""

import subprocess
import sys
from datetime import date, datetime, timedelta, timezone
from fractions import Fraction
from functools import cache
from math import inf

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from polars.testing import assert_frame_equal
from support.exact import compute_exact_sums
from support.interfaces import make_frame
from support.missing_packages import build_import_blocker
from support.time_zones import get_dateutil_zone

METRICS = ["n", "n_missing", "sst", "ssr", "r2", "corr", "mae", "max_error"]


@pytest.mark.parametrize("outlier", [1e9, 1e200, inf, None])
def test_value_outside_window_has_no_effect(backend, outlier):
    data = backend(make_frame(y=[outlier, 1, 2, 3], p=[0, 1, 2, 4]))
    table = backend.to_polars(
        data.fit.rolling("y", "p", window=3, metrics=["sst", "r2", "max_error"])
    )
    assert table.row(-1) == (2, 0.5, 1)


def make_daily_frame():
    rng = np.random.default_rng(5)
    y = np.where(rng.random(120) < 0.1, np.nan, 1e9 + rng.normal(size=120))
    days = [date(2024, 1, 1) + timedelta(int(day)) for day in rng.integers(0, 40, 120)]
    columns = {"g": rng.integers(0, 3, 120), "day": days, "y": y, "p": 1e9 + rng.normal(size=120)}
    return pl.DataFrame({**columns, "w": rng.choice([0, 0.5, 1e6], 120)}).with_row_index("row")


DAILY = make_daily_frame()


def compute_windows(data, truth, pred, window, **options):
    """Call `rolling`, or `expanding` if `window` is None."""
    if window is None:
        return data.fit.expanding(truth, pred, **options)
    return data.fit.rolling(truth, pred, window=window, **options)


@cache
def summarize_each_window(window, on, by, weights):
    """Return the expected windows of `DAILY`, from one `summary` call per row."""
    summaries = []
    for row in DAILY.to_dicts():
        rows = (DAILY.filter(g=row["g"]) if by else DAILY).sort(on or "row", "row")
        if on and not isinstance(window, int):
            days = {"7d": 7, "36h": 2, None: 99}[window]
            rows = rows.filter(pl.col(on).is_between(row[on] - timedelta(days), row[on], "right"))
        else:
            rows = rows.head(rows["row"].index_of(row["row"]) + 1).tail(window or 999)
        summaries.append(rows.fit.summary("y", "p", metrics=METRICS, weights=weights))
    return pl.concat(summaries)


@pytest.mark.parametrize(("by", "weights"), [(None, None), ("g", "w")])
@pytest.mark.parametrize(
    ("window", "on"),
    [(5, None), (5, "day"), ("7d", "day"), ("36h", "day"), (None, None), (None, "day")],
)
def test_each_row_matches_summary_of_its_window(backend, window, on, by, weights):
    options = {"on": on, "by": by, "metrics": METRICS, "weights": weights}
    actual = backend.to_polars(compute_windows(backend(DAILY), "y", "p", window, **options))
    expected = summarize_each_window(window, on, by, weights)
    assert_frame_equal(actual, expected, rel_tol=1e-11, abs_tol=1e-11)


def test_min_rows_counts_only_used_rows(backend):
    data = backend(make_frame(y=[1, None, 3, 4], p=[1, 1, 1, 1]))
    table = backend.to_polars(
        data.fit.rolling("y", "p", window=3, min_rows=2, metrics=["n", "sse"])
    )
    assert table.rows() == [(1, None), (1, None), (2, 4), (2, 13)]


def test_pandas_keeps_index_and_row_without_group_is_undefined():
    df = pd.DataFrame({"g": ["a", None, "a"], "y": [1, 5, 3], "p": 0}, index=[9, 9, 4])
    table = df.groupby("g").fit.expanding("y", "p", metrics=["n", "sst"])
    expected = pd.DataFrame({"n": [1, 0, 2], "sst": [0, np.nan, 2]}, index=df.index)
    pd.testing.assert_frame_equal(table, expected)


@pytest.mark.parametrize("window", [30, 150_000, None])
def test_long_windows_meet_accuracy_bound(window):
    y = 1e9 + np.where(np.arange(400_000) % 3, 0.1, 0.7)
    table = compute_windows(make_frame(y=y, p=y + 0.1), "y", "p", window)
    for end in (200_001, 400_000):
        rows = y[end - (window or end) : end]
        for name, exact in compute_exact_sums(rows, rows + 0.1).items():
            if name in ("sst", "sse", "n"):
                assert abs(Fraction(table[name][end - 1]) / exact - 1) < 1e-12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window": 0}, "window must be a whole number"),
        ({"window": "-1d", "on": "day"}, "a length of time"),
        ({"window": 3, "min_rows": 4}, "never has min_rows=4"),
        ({"window": "1mo", "on": "wait"}, "months needs dates"),
        ({"window": "7d"}, "needs on="),
        ({"window": "7d", "on": "g"}, "needs dates or times"),
        ({"window": 3, "on": "gaps"}, "none may be missing"),
        ({"window": 3, "weights": "minus"}, "weights.*must be finite"),
        ({"window": 3, "metrics": "median_ae"}, "cannot merge"),
    ],
)
def test_invalid_window_arguments_raise(backend, arguments, message):
    data = DAILY.with_columns(gaps=pl.col("day").shift(), minus=-1, wait=timedelta(1))
    with backend.raises(ValueError, TypeError, match=message):
        backend.to_polars(backend(data).fit.rolling("y", "p", **arguments))


def count_window_rows(data, window=None, **options):
    """Return `n` of each row's window, for any frame with the columns `t` and `y`."""
    table = compute_windows(data, "y", "y", window, on="t", metrics="n", **options)
    return list((table.collect() if isinstance(table, pl.LazyFrame) else table)["n"])


def make_time_frame(times):
    return pl.DataFrame({"t": times, "y": 1.0})


TEXT_DATES = ["9/30/2026", "10/1/2026"]
ARROW_DICTIONARY = pa.array(TEXT_DATES).dictionary_encode()


@pytest.mark.parametrize("window", [None, 2, "7d"])
@pytest.mark.parametrize(
    "data",
    [
        *(
            make_time_frame(TEXT_DATES).cast({"t": dtype}).lazy()
            for dtype in (pl.String, pl.Categorical)
        ),
        make_time_frame(TEXT_DATES),
        make_time_frame([{"year": 2026, "month": "May"}]),
        *(
            pd.DataFrame({"t": pd.Series(TEXT_DATES, dtype=dtype), "y": 1})
            for dtype in (object, "string", "category", pd.ArrowDtype(pa.string()))
        ),
        pd.DataFrame({"t": pd.arrays.ArrowExtensionArray(ARROW_DICTIONARY), "y": 1}),
        pd.DataFrame({"t": [1, "2"], "y": 1}),
        pd.DataFrame({"t": [(2026, "May"), (2026, "June")], "y": 1}),
        pd.DataFrame({"t": TEXT_DATES, "y": 1}).groupby("y"),
    ],
)
def test_text_order_column_raises_before_collection(data, window):
    with pytest.raises(TypeError, match=r"'t' orders the rows, but holds text.*parse it"):
        compute_windows(data, "y", "y", window, on="t")


def test_enum_order_column_follows_category_order(backend):
    months = pl.Series(["Feb", "Mar", "Jan"], dtype=pl.Enum(["Jan", "Feb", "Mar"]))
    assert count_window_rows(backend(make_time_frame(months))) == [2, 3, 1]


@pytest.mark.parametrize(
    "values", [[2, 3, 1], [0.2, 0.3, 0.1], [date(2026, 1, d) for d in (2, 3, 1)]]
)
def test_unordered_categories_are_sorted_by_value(values):
    assert count_window_rows(pd.DataFrame({"t": pd.Categorical(values, values), "y": 1})) == [
        2,
        3,
        1,
    ]


@pytest.mark.parametrize("missing_value", [np.nan, None])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_nan_or_null_in_order_column_raises(backend, missing_value, dtype):
    with backend.raises(ValueError, match="none may be missing"):
        count_window_rows(backend(make_time_frame(pl.Series([1, missing_value, 2], dtype=dtype))))


@pytest.mark.parametrize("last", [{"a": np.nan}, {"a": None}, None])
def test_missing_field_in_struct_order_column_raises(last):
    assert count_window_rows(make_time_frame([{"a": 2.0}, {"a": 1.0}])) == [2, 1]
    with pytest.raises(ValueError, match="none may be missing"):
        count_window_rows(make_time_frame([{"a": 2.0}, last]))
    with pytest.raises(ValueError, match="none may be missing"):
        count_window_rows(pd.DataFrame({"t": [(2.0,), last and (last["a"],)], "y": 1}))


@pytest.mark.parametrize(
    "window",
    [
        *("1MS", "1Ms", "1M", "1ME", "1Q", "1QS", "1Y", "1YS", "P1M", "1B", "3i", "1.5d", "0.5mo"),
        *("7", "", "d", "0d", "1d-1h", "1d 5", 2.0, timedelta(0), pd.NaT, pd.DateOffset(days=1)),
        *(np.timedelta64(1, "M"), np.timedelta64("NaT", "s")),
    ],
    ids=repr,
)
def test_ambiguous_or_invalid_duration_raises(window):
    with pytest.raises(ValueError, match="a number of rows or a length of time"):
        count_window_rows(make_time_frame([date(2026, 1, 1)]), window)


@pytest.mark.parametrize(
    ("seconds", "formats"),
    [
        (7 * 86_400, ["7d", "7D", "1w", "1W", "7 Days", "P1W", np.timedelta64(1, "W")]),
        (86_400, ["1 day", "24H", "P1D", timedelta(1), pd.Timedelta(days=1)]),
        (129_600, ["36h", "1d12h", "1 days 12:00:00", "1 day, 12 hours", "P1DT12H"]),
        (5400, ["90min", "90m", "1.5h", "01:30:00", "PT1H30M", np.timedelta64(6, "15m")]),
        (2, ["2s", "2000ms", "2000000us", "2000000000ns"]),
    ],
)
def test_equivalent_duration_formats_give_equal_windows(seconds, formats):
    length = seconds * 10**9
    data = make_time_frame(pl.Series([0, length - 1, length], dtype=pl.Datetime("ns")))
    for window in formats:
        assert count_window_rows(data, window) == [1, 2, 2], window


MIDNIGHTS = pd.Series(pd.date_range("2026-03-27", periods=5, tz="Europe/Berlin"))


@pytest.mark.parametrize(
    "times",
    [
        *(MIDNIGHTS.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")),
        MIDNIGHTS.dt.tz_convert(get_dateutil_zone("Europe/Berlin")),
        MIDNIGHTS.astype(object),
        MIDNIGHTS.astype("category"),
        MIDNIGHTS.astype(pd.ArrowDtype(pa.timestamp("s", "Europe/Berlin"))),
    ],
)
def test_days_follow_daylight_saving_and_hours_do_not(times):
    df = pd.DataFrame({"t": times, "y": 1})
    for data in (df, df.groupby("y")):
        assert count_window_rows(data, "2d") == [1, 2, 2, 2, 2]
        assert (
            count_window_rows(data, "48h")
            == count_window_rows(data, timedelta(2))
            == [1, 2, 2, 3, 3]
        )


MONTH_ENDS = pd.Series(pd.to_datetime(["2026-02-28", "2026-03-01", "2026-03-31", "2026-04-01"]))


@pytest.mark.parametrize(
    "times",
    [
        MONTH_ENDS.dt.date,
        MONTH_ENDS.dt.to_period("D"),
        MONTH_ENDS.dt.tz_localize(timezone(timedelta(hours=5, minutes=30))),
        MONTH_ENDS.dt.tz_localize(tz.tzoffset(None, 19_800)),
        MONTH_ENDS.dt.tz_localize("+05:30").astype(pd.ArrowDtype(pa.timestamp("ms", "+05:30"))),
        *(MONTH_ENDS.dt.date.astype(pd.ArrowDtype(t)) for t in (pa.date32(), pa.date64())),
        MONTH_ENDS.astype(pd.ArrowDtype(pa.timestamp("s"))),
    ],
)
def test_month_offset_is_clamped_to_month_end(times):
    df = pd.DataFrame({"t": times, "y": 1})
    assert count_window_rows(df, "1mo") == [1, 2, 2, 2]
    assert count_window_rows(df, "1mo1h") == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("backend", "window"),
    [
        *(("polars", window) for window in ("1d", "1w", "1mo", "1q", "8mo", "1y", "2d90m", "25h")),
        ("pandas", "1d"),
        ("pandas", "1mo"),
        ("lazy", "2d90m"),
    ],
    indirect=["backend"],
)
@pytest.mark.parametrize(
    ("zone", "unit"),
    [(None, "ns"), ("Europe/Berlin", "us"), ("America/Santiago", "ms"), ("Australia/Sydney", "ns")],
)
def test_calendar_windows_match_polars_offset_by(backend, window, zone, unit):
    rng = np.random.default_rng(0)
    ends = datetime(2023, 1, 1), datetime(2024, 12, 31)
    times = pl.datetime_range(*ends, "30m", time_unit=unit, time_zone=zone, eager=True)
    data = pl.DataFrame({"t": times, "y": rng.integers(0, 99, len(times)), "p": 0})
    actual = backend(data).fit.rolling("y", "p", window=window, on="t", metrics=["n", "sse"])
    first = times.search_sorted(times.dt.offset_by(f"-{window}"), "right").to_numpy()
    sums = np.append(0, (data["y"] ** 2).cum_sum())
    expected = {"n": np.arange(1, len(sums)) - first, "sse": sums[1:] - sums[first] + 0.0}
    assert_frame_equal(backend.to_polars(actual), pl.DataFrame(expected), check_exact=True)


@pytest.mark.filterwarnings("ignore:`rolling_mean_by` is considered unstable")
def test_month_windows_of_shuffled_dates_match_polars_rolling(backend):
    data = DAILY.with_columns(day=pl.col("day") + timedelta(days=55), y=pl.col("row"), p=0)
    actual = backend(data).fit.rolling("y", "p", window="1mo", on="day", by="g", metrics="mae")
    peer = data.select(mae=pl.col("y").rolling_mean_by("day", "1mo").over("g"))
    assert_frame_equal(backend.to_polars(actual), peer)


def test_window_start_can_move_backwards_at_any_row():
    """The rows at which blocks and stacks start depend on the row count, so it varies."""
    rng = np.random.default_rng(1)
    for row_count in (*range(2, 60), 100_000):
        days = rng.choice([58, 58, 86, 87, 88, 89], row_count)  # 28 February, and the end of March
        times = pl.Series(np.sort(days * 86_400_000 + rng.integers(0, 86_400_000, row_count)))
        times = times.cast(pl.Datetime("ms"))
        first, stop = (times.search_sorted(t, "right") for t in (times.dt.offset_by("-1mo"), times))
        assert count_window_rows(make_time_frame(times), "1mo") == (stop - first).to_list()


def test_day_window_spans_date_skipped_by_time_zone():
    times = pd.date_range("2011-12-29 18:00", periods=4, freq="12h", tz="Pacific/Apia")
    assert count_window_rows(pd.DataFrame({"t": times, "y": 1}), "1d") == [1, 2, 2, 2]


@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize(
    ("window", "expected"),
    [
        *((w, [1, 2, 3]) for w in (None, 10**30, "321y", "120000d", "3000000h", timedelta.max)),
        *((f"{10**30}{unit}", [1, 2, 3]) for unit in ("y", "d", "ns")),
        *((w, [1, 2, 2]) for w in ("320y", "110000d", "2700000h", timedelta(110_000))),
        ("1d", [1, 1, 1]),
    ],
)
def test_nanoseconds_centuries_apart_do_not_overflow(backend, window, expected, zone):
    times = pl.Series([datetime(year, 1, 1) for year in (1700, 1900, 2020)])
    assert (
        count_window_rows(backend(make_time_frame(times.cast(pl.Datetime("ns", zone)))), window)
        == expected
    )


def test_window_can_exceed_int64_nanoseconds():
    times = pl.Series([-(2**63) + 1, 0, 2**63 - 1], dtype=pl.Datetime("ns"))
    assert count_window_rows(make_time_frame(times), "584y") == [1, 2, 2]
    assert count_window_rows(make_time_frame(times), "585y") == [1, 2, 3]


@pytest.mark.parametrize(
    "times",
    [
        pl.Series([0, 2**63 - 1, -(2**63)]),
        pl.Series([2**64 - 2, 2**64 - 1, 0], dtype=pl.UInt64),
        pl.Series([0.0, inf, -inf]),
        pl.Series([date(2026, 1, 1), date.max, date.min]),
    ],
)
def test_expanding_window_spans_full_range_of_dtype(backend, times):
    assert count_window_rows(backend(make_time_frame(times))) == [2, 3, 1]


@pytest.mark.parametrize("window", ["1mo", "1d", "1h", None])
def test_empty_frame_has_no_windows(backend, window):
    assert (
        count_window_rows(backend(make_time_frame(pl.from_pandas(MIDNIGHTS)).clear()), window) == []
    )


def test_calendar_windows_work_without_pyarrow():
    code = f"""
import pandas as pd, fitexpr
days = pd.Series(pd.date_range("2026-03-27", periods=5, tz={get_dateutil_zone("Europe/Berlin")!r}))
for t in (days, days.dt.date, days.dt.tz_localize(None).dt.to_period("D")):
    table = pd.DataFrame(dict(t=t, y=1)).fit.rolling("y", "y", window="2d", on="t")
    assert list(table["n"]) == [1, 2, 2, 2, 2]
"""
    subprocess.run([sys.executable, "-c", build_import_blocker({"pyarrow"}) + code], check=True)


def test_window_of_minutes_on_dates_raises():
    rows = pl.DataFrame({"day": pl.Series([1, 2]).cast(pl.Date), "y": 1, "p": 2})
    with pytest.raises(ValueError, match='"m" is minutes'):
        rows.fit.rolling("y", "p", window="12m", on="day")


ADDITIVE_METRICS = ["n", "n_missing", "mse", "mae"]
CENTERED_METRICS = ["r2", "corr", "max_error", "d2_tweedie"]


@pytest.mark.parametrize(
    ("backend", "threads", "metrics"),
    [
        ("polars", "1", ADDITIVE_METRICS),
        ("pandas", "5", ADDITIVE_METRICS),
        ("lazy", "1", CENTERED_METRICS),
        ("polars", "5", CENTERED_METRICS),
    ],
    indirect=["backend"],
)
def test_expanding_state_carries_across_threads_and_flushes(backend, monkeypatch, threads, metrics):
    monkeypatch.setenv("FITEXPR_THREADS", threads)
    rng, count = np.random.default_rng(8), 200_000
    y = np.where(rng.random(count) < 0.05, np.nan, 1e6 + rng.normal(size=count))
    groups = np.where(np.arange(count) > 150_000, rng.integers(0, 4, count), np.arange(count) % 3)
    data = pl.DataFrame(
        {"g": groups, "y": y, "p": 1e6 + rng.normal(size=count), "w": rng.random(count)}
    )
    options = {"metrics": metrics, "weights": "w"} | ({"power": 1} if "r2" in metrics else {})
    actual = backend.to_polars(backend(data).fit.expanding("y", "p", by="g", **options))
    for row in [*range(30, count, 9973), 39_999, 40_000, count - 1]:
        expected = data.head(row + 1).filter(g=groups[row]).fit.summary("y", "p", **options)
        assert_frame_equal(actual[row], expected, rel_tol=1e-9, abs_tol=1e-11)
