"""Merging states gives exact results for every key dtype and every split of the rows."""

import pickle
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import combinations_with_replacement, cycle, pairwise, product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.distributed_cases import assert_frames_close
from support.interfaces import force_batches
from support.key_cases import LABELS, sample_keyed_frame

import fitexpr as fx

LARGE_ID, NOON = 1234567890123456789, pd.Timestamp("2024-03-01 12:00")
UTC_NOON, INDIA = NOON.tz_localize("UTC"), timezone(timedelta(hours=5.5))


def make_arrow_series(values, arrow_type=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type)))


def make_temporal_series(dtype, *values):
    return pl.Series(values).cast(dtype)


# Key columns. Most pairs within a family can merge, and pairs from different families cannot.
FAMILIES = {
    "number": [
        pl.Series([1, -1, None], dtype=pl.Int8),
        pl.Series([LARGE_ID, LARGE_ID + 1]),
        pl.Series([2**64 - 1, 1], dtype=pl.UInt64),
        pl.Series([2**100, 1], dtype=pl.Int128),
        pl.Series([0.5, -0.0, 1, None]),
        pl.Series([0.1, 1], dtype=pl.Float32),
        pl.Series([Decimal("1.0"), Decimal("0.1")]),
        pl.Series([Decimal("0.125"), None]),
        pd.Series([1, 0]),
        pd.Series([LARGE_ID, LARGE_ID + 1]),
        pd.Series([2**64 - 1, 2**64 - 2], dtype="uint64"),
        pd.Series([-1, LARGE_ID, None], dtype="Int64"),
        pd.Series([1, 0.5, np.nan]),
        pd.Series([2**70, 1, None], dtype=object),
        pd.Series([Decimal("0.10"), Decimal(1)]),
        pd.Series(pd.Categorical([3, 1, None], [3, 2, 1])),
        make_arrow_series([1, 7, None]),
    ],
    "bool": [
        pl.Series([True, False, None]),
        pd.Series([True, False]),
        pd.Series([True, None]),
        make_arrow_series([False, None]),
    ],
    "text": [
        pl.Series(["a", "1", None]),
        pl.Series(["z", "a"], dtype=pl.Categorical),
        pl.Series(["q", "z"], dtype=pl.Categorical(pl.Categories("custom", physical=pl.UInt8))),
        pl.Series(["z", None], dtype=pl.Enum(["z", "b", "a"])),
        pd.Series(["a", "", None]),
        pd.Series(["b", "z"], dtype=object),
        pd.Series(pd.Categorical(["a", "z", None], ["a", "z"], ordered=True)),
        make_arrow_series(["z", "q", None], pa.dictionary(pa.int8(), pa.string())),
    ],
    "datetime": [
        make_temporal_series(pl.Datetime("ns"), NOON.value, NOON.value + 1),
        make_temporal_series(pl.Datetime("ms"), NOON.value // 10**6, None),
        pl.Series([datetime(3000, 1, 1)]),
        pd.Series([NOON, None]).dt.as_unit("s"),
        pd.Series([NOON + pd.Timedelta(1), NOON], dtype=object),
        pd.Series(np.array(["3000-01-01"], "M8[us]")),
        make_arrow_series([NOON, None], pa.timestamp("ms")),
    ],
    "instant": [
        make_temporal_series(pl.Datetime("us", "Asia/Tokyo"), NOON.value // 1000, None),
        pd.Series([UTC_NOON, None]).dt.tz_convert(INDIA),
        pd.Series([UTC_NOON]).dt.tz_convert("dateutil/Europe/Berlin"),
        pd.Series([UTC_NOON, UTC_NOON.tz_convert(INDIA) + pd.Timedelta(1)], dtype=object),
        make_arrow_series([UTC_NOON, None], pa.timestamp("s", "+05:30")),
    ],
    "duration": [
        make_temporal_series(pl.Duration("ns"), 10**9, 10**9 + 1),
        make_temporal_series(pl.Duration("ms"), 1000, 10**13),
        pd.Series([timedelta(seconds=1), None]),
        make_arrow_series([1], pa.duration("s")),
    ],
    "date": [
        pl.Series([NOON.date()]),
        pd.Series([date(1, 1, 1), None]),
        make_arrow_series([NOON.date()]),
    ],
    "missing": [
        pl.Series([None]),
        pl.Series([None], dtype=pl.String),
        pd.Series([np.nan]),
        pd.Series([None]),
        pd.Series([pd.NaT]),
    ],
}


def to_python_values(column):
    """Convert `column` to Python values, which compare exactly, with None for missing."""
    if isinstance(column, pl.Series) and column.dtype in (pl.Datetime, pl.Duration):
        column = column.to_pandas()
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = pd.DatetimeIndex(column).tz_convert("UTC")
    return [None if pd.isna(value) else value for value in column.to_list()]


def make_frame_with_key(key):
    library = pl if isinstance(key, pl.Series) else pd
    return library.DataFrame({"k": key, "y": np.arange(len(key)) + 1.0, "p": np.zeros(len(key))})


def round_trip_parquet(state, path):
    state.write_parquet(path)
    return fx.read_moments(path)


def compute_state(part):
    return part.fit.moments("y", "p", by="k", metrics="mae")


MERGE_METHODS = {
    "states": lambda a, b, path: compute_state(b) + compute_state(a),
    "file and state": lambda a, b, path: (
        round_trip_parquet(compute_state(a), path) + compute_state(b)
    ),
    "batches": lambda a, b, path: fx.moments([a, b, a[:0]], "y", "p", by="k"),
}


@pytest.mark.parametrize("method", MERGE_METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_key_dtypes_merge_exactly_or_raise(family, method, tmp_path):
    columns = FAMILIES[family]
    pairs = [
        *combinations_with_replacement(columns, 2),
        *product(columns, FAMILIES["missing"]),
    ]
    if (
        method == "file and state"
    ):  # Only the first key is stored, so each needs just a few partners.
        pairs = [*zip(columns, columns, strict=True), *zip(columns, cycle(FAMILIES["missing"]))]
        pairs += [(key, columns[0]) for key in columns[1:]]
    pairs = [(a, b) for a, b in pairs if method != "batches" or type(a) is type(b)]
    rejections = []
    for keys in pairs:
        try:
            state = MERGE_METHODS[method](*map(make_frame_with_key, keys), tmp_path / "state")
        except ValueError as error:
            rejections.append((keys, str(error)))
            continue
        expected = {}
        for key in keys:
            for y, label in enumerate(to_python_values(key), 1):
                expected[label] = expected.get(label, 0) + y**2
        table = state.summary(metrics="sse")
        labels = to_python_values(table["k"] if isinstance(table, pl.DataFrame) else table.index)
        assert len(labels) == len(expected), keys
        assert dict(zip(labels, table["sse"], strict=True)) == expected, keys
    assert len(rejections) < len(pairs) / 4
    for (a, b), message in rejections:
        assert "the key 'k' does not match" in message
        assert a is not b
        assert not any(b is null_key for null_key in FAMILIES["missing"])


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"missing"}))
def test_keys_of_different_families_raise(family):
    others = [FAMILIES[other][0] for other in FAMILIES.keys() - {family, "missing"}]
    for key in FAMILIES[family]:
        for other in others:
            with pytest.raises(ValueError, match="the key 'k' does not match"):
                compute_state(make_frame_with_key(key)) + compute_state(make_frame_with_key(other))


METRICS = {"metrics": ["n", "n_missing", "r2", "corr", "mae", "max_error"]}
STATE_LAYOUTS = {
    "one model": {"pred": "p"},
    "weights": {"pred": "p", "weights": "w"},
    "several models": {"pred": ["p", "q"]},
    "long data": {"pred": "p", "model": "who", "rows": "each"},
}
LAZY_OPERATIONS = {
    "summary": lambda fit: fit.summary("y", ["p", "q"], by=["k", "j"], totals="cube", **METRICS),
    "anova": lambda fit: fit.anova("y", "k", by="j", weights="w"),
    "ols": lambda fit: fit.ols("y", "p", by="k").coefficients(),
}


def sample_rows_with_key(kind):
    values_by_name = {"j": [2, 1, None], "w": [0, 0.5, 9], "q": [1, 2, 3, None], "who": ["b", "a"]}
    columns = {name: pl.Series(values, strict=False) for name, values in values_by_name.items()}
    return sample_keyed_frame(200, k=LABELS[kind].extend_constant(None, 1), **columns)


@pytest.mark.parametrize(("kind", "layout"), list(zip(LABELS, cycle(STATE_LAYOUTS))))
def test_merged_batches_and_states_match_single_pass(kind, layout, tmp_path):
    rows = sample_rows_with_key(kind)
    options = {"truth": "y", "by": ["k", "j"], **STATE_LAYOUTS[layout]}
    cuts = np.random.default_rng(list(kind.encode())).integers(0, len(rows), 2).tolist()
    cuts += [cuts[0], cuts[0] + 1]  # Include an empty part and a part of one row.
    edges = [0, *sorted(cuts), len(rows)]
    parts = [rows[start:stop] for start, stop in pairwise(edges)]
    states = [part.fit.moments(**options) for part in parts]
    for state in (
        fx.moments(parts, **options),
        sum(round_trip_parquet(state, tmp_path / "state") for state in states),
        sum(pickle.loads(pickle.dumps(state)) for state in states),
    ):
        assert_frames_close(state.summary(**METRICS), rows.fit.summary(**options, **METRICS))


@pytest.mark.parametrize("operation", LAZY_OPERATIONS)
@settings(max_examples=12)
@given(kind=st.sampled_from(list(LABELS)), batch_rows=st.integers(30, 150))
def test_lazy_batches_match_eager_frame(operation, monkeypatch, kind, batch_rows):
    force_batches(monkeypatch, batch_rows)
    rows = sample_rows_with_key(kind).sort("k")  # so that batches have different labels
    assert_frames_close(
        LAZY_OPERATIONS[operation](rows.lazy().fit).collect(), LAZY_OPERATIONS[operation](rows.fit)
    )
