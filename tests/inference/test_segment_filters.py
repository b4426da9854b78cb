"""Tests of `segment_filter`, also on columns whose type differs from that in the search."""

import json
import pickle
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.time_zones import get_dateutil_zone

import fitexpr as fx

VALUE_INDICES = np.arange(160) % 4
IS_HIGH_ERROR = (VALUE_INDICES == 1).tolist()


def to_polars_frame(values, dtype=None):
    """Return a frame that repeats four `values`. The second marks the high-error rows."""
    return pl.DataFrame({"x": pl.Series(values, dtype=dtype).gather(VALUE_INDICES)})


def to_pandas_frame(values, dtype=None):
    return pd.DataFrame(
        {"x": pd.Series(values, dtype=dtype).take(VALUE_INDICES).reset_index(drop=True)}
    )


def find_worst_segment(data):
    """Return the label and the filter of the worst segment of `data`."""
    truth = np.where(IS_HIGH_ERROR, 9.0, 1.0) + np.linspace(0, 0.1, len(IS_HIGH_ERROR))
    result = data.fit.worst_segments(truth, 0 * truth, features=["x"], top=1)
    assert list(result["n"]) == [sum(IS_HIGH_ERROR)]
    return result["segment"][0], result["filter"][0]


def apply_filter(text, data):
    """Return the mask of the filter `text`, and check that every polars form of it agrees."""
    mask = fx.segment_filter(text, data).to_list()
    if isinstance(data, pl.DataFrame):
        expression = pickle.loads(pickle.dumps(fx.segment_filter(text)))
        for other in (data.lazy().select(expression), fx.segment_filter(text, data.lazy())):
            assert other.collect()["in_segment"].to_list() == mask
    return mask


CODES = [1, 2, 3, None]
BOOLEANS = [False, True, False, None]
TENTHS = [0.1, 0.2, 0.3, None]
IDS = [2**60, 2**60 + 1, 2**60 + 2, None]
INT128_IDS = [2**70, 2**70 + 1, 2**70 + 2, None]
STRINGS = ["a", "b", "c", None]
DAYS = [*(date(2026, 3, day) for day in (28, 29, 30)), None]
TIMESTAMPS = pd.Series(pd.to_datetime(DAYS))
BERLIN = TIMESTAMPS.dt.tz_localize("Europe/Berlin")
NANOSECONDS = [1_800_000_000 * 10**9 + step for step in range(3)] + [None]
DURATIONS = [*(timedelta(seconds=s) for s in (1, 2, 3)), None]
TIMES = [time(1), time(2), time(3), None]

# Each family holds the same values in many types.
FAMILIES = {
    "codes": [
        *(
            to_polars_frame(CODES, t)
            for t in (pl.Int8, pl.UInt64, pl.Int128, pl.Float32, pl.Decimal(9, 2))
        ),
        *(
            to_pandas_frame(CODES, t)
            for t in ("Int64", float, object, "category", "int32[pyarrow]")
        ),
        to_pandas_frame(pd.Series(CODES, dtype=float).astype("category")),
        to_pandas_frame(CODES, pd.SparseDtype(float)),
    ],
    "booleans": [
        to_polars_frame(BOOLEANS),
        *(to_pandas_frame(BOOLEANS, t) for t in ("boolean", object, "category")),
    ],
    "tenths": [
        to_polars_frame(TENTHS),
        to_pandas_frame(TENTHS),
        to_pandas_frame(TENTHS, "category"),
    ],
    "ids": [
        *(to_polars_frame(IDS, t) for t in (pl.Int64, pl.UInt64, pl.Decimal(38, 0))),
        *(to_pandas_frame(IDS, t) for t in ("Int64", object)),
        to_pandas_frame(pd.array(IDS), "category"),
    ],
    "int128": [to_polars_frame(INT128_IDS, pl.Int128), to_pandas_frame(INT128_IDS, object)],
    "strings": [
        *(
            to_polars_frame(STRINGS, t)
            for t in (pl.String, pl.Categorical, pl.Enum(["c", "z", "b", "a"]))
        ),
        *(to_pandas_frame(STRINGS, t) for t in (object, "string", "category")),
    ],
    "days": [
        *(to_polars_frame(DAYS, t) for t in (pl.Date, pl.Datetime("ms"), pl.Datetime("ns"))),
        *(
            to_pandas_frame(DAYS, t)
            for t in (object, "M8[s]", "category", pd.ArrowDtype(pa.date32()))
        ),
        to_pandas_frame(TIMESTAMPS.dt.to_period("D")),
    ],
    "instants": [
        *(
            to_pandas_frame(BERLIN.dt.tz_convert(z))
            for z in ("UTC", "+05:30", get_dateutil_zone("Asia/Tokyo"))
        ),
        to_pandas_frame(BERLIN, "category"),
        to_polars_frame(pl.from_pandas(BERLIN)),
    ],
    "nanoseconds": [
        to_polars_frame(NANOSECONDS, pl.Datetime("ns")),
        to_pandas_frame(pd.to_datetime(pd.array(NANOSECONDS))),
    ],
    "durations": [
        to_polars_frame(DURATIONS),
        *(to_pandas_frame(DURATIONS, t) for t in ("m8[s]", "m8[ns]", object)),
    ],
    "times": [to_polars_frame(TIMES), to_pandas_frame(TIMES)],
    "intervals": [to_pandas_frame(pd.cut([1, 2, 3, 9], [0, 1, 2, 3]))],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_filter_selects_same_values_in_every_dtype(family):
    for text in {find_worst_segment(searched)[1] for searched in FAMILIES[family]}:
        for data in FAMILIES[family]:
            assert apply_filter(text, data) == IS_HIGH_ERROR, (text, data["x"].dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_condition_applies_to_every_dtype(family):
    for data in FAMILIES[family]:
        assert apply_filter('[{"column": "x", "is": null}]', data) == (VALUE_INDICES == 3).tolist()


@pytest.mark.parametrize(
    ("searched", "other"),
    [
        (to_polars_frame(CODES).cast(pl.String).cast(pl.Categorical), to_polars_frame(CODES)),
        (to_polars_frame(CODES).cast(pl.String), to_pandas_frame(CODES, float)),
        (to_polars_frame(IDS).cast(pl.String), to_polars_frame(IDS)),
        (to_polars_frame(BOOLEANS).cast(pl.String), to_pandas_frame(BOOLEANS)),
        (to_pandas_frame(CODES, "category"), to_polars_frame(CODES, pl.Float64).cast(pl.String)),
        (to_pandas_frame(BOOLEANS), to_polars_frame(BOOLEANS).cast(pl.String)),
        (to_polars_frame(BOOLEANS), to_polars_frame(BOOLEANS).cast(pl.Int8)),
        (to_polars_frame(TENTHS), to_polars_frame(TENTHS, pl.Float32)),
        (to_polars_frame(TENTHS, pl.Float32), to_polars_frame(TENTHS, pl.Float32).cast(pl.Float64)),
        (to_polars_frame(TENTHS), to_pandas_frame([Decimal(f"0.{digit}") for digit in "1234"])),
        (to_polars_frame(DAYS), to_pandas_frame(TIMESTAMPS + timedelta(hours=23))),
        (to_polars_frame(DAYS), to_pandas_frame(BERLIN)),
    ],
)
def test_filter_selects_same_rows_after_cast(searched, other):
    assert apply_filter(find_worst_segment(searched)[1], other) == IS_HIGH_ERROR


@pytest.mark.parametrize(
    ("searched", "other"),
    [
        (to_polars_frame(STRINGS), to_polars_frame(CODES)),
        (to_polars_frame(STRINGS), to_pandas_frame(DAYS)),
        (to_polars_frame(CODES), to_pandas_frame(STRINGS)),
        (to_pandas_frame(CODES, "category"), to_polars_frame(STRINGS)),
        (to_polars_frame(CODES), to_polars_frame(DAYS)),
        (to_polars_frame(DAYS), to_pandas_frame(CODES)),
        (to_pandas_frame(DAYS, "category"), to_polars_frame(DAYS).cast(pl.String)),
        (to_polars_frame(DURATIONS), to_polars_frame(CODES)),
        (to_pandas_frame(TIMESTAMPS), to_pandas_frame(BERLIN)),
        (to_pandas_frame(BERLIN), to_polars_frame(DAYS)),
        (to_polars_frame(IDS), to_pandas_frame(IDS, float)),
        (FAMILIES["intervals"][0], to_polars_frame(CODES)),
        (FAMILIES["intervals"][0], to_polars_frame(STRINGS)),
    ],
)
def test_incompatible_column_type_raises(searched, other):
    with pytest.raises(TypeError, match=r"column 'x' holds .* cannot test"):
        fx.segment_filter(find_worst_segment(searched)[1], other)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float32, pl.Datetime("ns"), pl.Duration("us")])
def test_bin_range_filter_selects_counted_rows(backend, dtype):
    steps = np.random.default_rng(0).permutation(1000)
    x = pl.Series(steps / 1000 if dtype.is_float() else steps + 2**60 // 1000).cast(dtype)
    data = pl.DataFrame({"x": x, "y": np.where((steps >= 300) & (steps < 500), 9, 1), "p": 0})
    result = backend.to_polars(backend(data).fit.worst_segments("y", "p", features=["x"], top=1))
    assert result["n"][0] == 200
    assert apply_filter(result["filter"][0], data) == (data["y"] == 9).to_list()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (to_polars_frame(IDS), f"x = {2**60 + 1}"),
        (to_pandas_frame(BERLIN), "x = 2026-03-29 UTC+01:00"),
        (to_polars_frame(NANOSECONDS, pl.Datetime("ns")), "x = 2027-01-15 08:00:00.000000001"),
        (to_polars_frame([datetime(year, 1, 1) for year in (1, 2, 3, 9999)]), "x = 0002-01-01"),
        (to_polars_frame(DURATIONS), "x = 2"),
        (to_polars_frame(TIMES), "x = 02:00:00"),
    ],
)
def test_segment_label_shows_exact_value(data, text):
    assert find_worst_segment(data)[0] == text


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ({"above": 1.5}, [False, False, True]),
        ({"up_to": -1000}, [False, False, False]),
        ({"up_to": 10**30}, [True, True, True]),
        ({"above": -129, "up_to": 126}, [True, True, False]),
        ({"is": 1.5}, [False, False, False]),
        ({"is": 127}, [False, False, True]),
        ({"is": -128}, [True, False, False]),
    ],
)
def test_bound_outside_column_range(operands, expected):
    data = pl.DataFrame({"x": pl.Series([-128, 1, 127], dtype=pl.Int8)})
    assert apply_filter(json.dumps([{"column": "x", **operands}]), data) == expected


@pytest.mark.parametrize("name", ["", "^g$", "*", "in_segment"])
def test_special_column_names_support_two_conditions(name):
    data = pl.DataFrame({"g": [9, 9, 0], name: [1, 2, 3]})
    text = json.dumps([{"column": name, "above": 1}, {"column": name, "up_to": 2}])
    assert (
        apply_filter(text, data)
        == apply_filter(text, pd.DataFrame(data.to_dict()))
        == [False, True, False]
    )


@pytest.mark.parametrize(
    "text",
    [
        *(None, "x > 1", "[[]]", "{}", "[1]", '{"column": "x", "is": 1}', '[{"is": 1}]'),
        '[{"column": "x"}]',
        '[{"column": "x", "below": 1}]',
        '[{"column": "x", "is": 1, "above": 0}]',
        '[{"column": "x", "is": [1]}]',
        '[{"column": "x", "above": "1"}]',
        '[{"column": "x", "above": null}]',
        '[{"column": "x", "above": NaN}]',
        '[{"column": "x", "type": "date", "above": 1.5}]',
        '[{"column": "x", "type": "dates", "above": 1}]',
    ],
)
def test_malformed_filter_raises(text):
    with pytest.raises(ValueError, match="expected a value of the column `filter`"):
        fx.segment_filter(text)
