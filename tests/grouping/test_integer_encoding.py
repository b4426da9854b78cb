"""Fast paths for large inputs: estimated key ranges, evenly spaced keys, and nulls in place."""

from itertools import cycle, product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fitexpr as fx
from fitexpr.grouping.integer_encoding import MIN_ROWS_TO_ESTIMATE_RANGE

ROW_COUNT = MIN_ROWS_TO_ESTIMATE_RANGE + 1001
rng = np.random.default_rng(8)
TRUTH, KEY = pl.col("y"), pl.col("k")
DATA = pl.DataFrame(
    {
        "k": rng.integers(10, 40, ROW_COUNT),
        "j": rng.integers(0, 3, ROW_COUNT),
        "y": rng.integers(0, 9, ROW_COUNT),
        "p": rng.integers(0, 9, ROW_COUNT),
    }
)
IS_UNSAMPLED_ROW = pl.int_range(pl.len()) == ROW_COUNT - 2
DAY_MS = 86_400_000


def assert_aggregates_match_polars(backend, data, by):
    error = (TRUTH - pl.col("p")).cast(pl.Float64)
    expected = data.group_by(by).agg(
        n=error.count().cast(int), sse=(error**2).sum(), mae=error.abs().mean()
    )
    expected = expected.sort(by, nulls_last=True)
    df = backend(data)
    metrics = ["n", "sse", "mae"]
    for actual in (
        df.fit.summary("y", "p", by=by, metrics=metrics),
        df.fit.agg([getattr(fx, name)("y", "p") for name in metrics], by=by),
    ):
        assert_frame_equal(backend.to_polars(actual), expected, check_dtypes=False)
    medians = backend.to_polars(df.fit.median_ae("y", ["p", "y"], by=by))
    assert medians.height == 2 * expected.height


# The estimated range of `k` is 8 to 41. Each outlier is tested on every backend and key order.
OUTLIER_CASES = [
    (backend, outlier, by)
    for (outlier, backend), by in zip(
        product([7, 8, 41, 42, 900, -(2**63), 2**62 + 20, None], ["pandas", "polars", "lazy"]),
        cycle(["k", "kj", "jk", "kj", "jk", "k", "jk", "k", "kj"]),
    )
]


@pytest.mark.parametrize(("backend", "outlier", "by"), OUTLIER_CASES, indirect=["backend"])
def test_key_outside_sample_gets_separate_group(backend, outlier, by):
    data = DATA.with_columns(k=pl.when(IS_UNSAMPLED_ROW).then(outlier).otherwise(KEY))
    assert_aggregates_match_polars(backend, data, list(by))


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.UInt64, pl.Date], ids=str)
def test_estimated_range_stays_within_dtype(backend, dtype):
    key = {pl.Int8: KEY + 88, pl.UInt8: KEY - 10, pl.UInt64: KEY - 10}.get(dtype, KEY)
    assert_aggregates_match_polars(backend, DATA.with_columns(key.cast(dtype)).sort("k"), ["k"])


@pytest.mark.parametrize("outlier", [DAY_MS, -900 * DAY_MS, 20 * DAY_MS + 1, 2**52, None])
def test_midnight_timestamps_with_one_outlier(backend, outlier):
    times = pl.when(IS_UNSAMPLED_ROW).then(outlier).otherwise(KEY * DAY_MS).cast(pl.Datetime("ms"))
    assert_aggregates_match_polars(backend, DATA.with_columns(k=times), ["k"])


def test_pandas_groupby_drops_missing_key_but_keeps_unsampled_key():
    df = DATA.with_columns(k=pl.when(IS_UNSAMPLED_ROW).then(7).otherwise(KEY)).to_pandas()
    df["j"] = df["j"].astype("Int64").mask(df["j"] == df["j"][0] + 1)
    grouped = df.groupby(["k", "j"])
    assert grouped.fit.n("y").to_dict() == grouped.size().to_dict()


def test_nulls_in_sliced_and_chunked_columns(backend):
    data = DATA.with_columns(pl.when(TRUTH != 3).then("p"), y=pl.when(KEY != 11).then(TRUTH * 1.0))
    chunks = [data[5:200_003], data.drop_nulls().head(77), data[200_003:]]
    assert_aggregates_match_polars(backend, pl.concat(chunks, rechunk=False), ["j"])


@pytest.mark.parametrize("dtype", ["Float64", "Float32", "Int8", "UInt64"])
def test_masked_pandas_values_are_dropped(dtype):
    df = DATA.to_pandas()[::-1]
    pred = pd.Series(df["p"].array.astype(dtype)).mask(df["y"].to_numpy() == 3).array
    complete = df[df["y"] != 3]
    assert fx.sse(df["y"].to_numpy(), pred) == ((complete["y"] - complete["p"]) ** 2).sum()


def test_null_in_last_block_drops_row_for_all_models():
    data = DATA.with_columns(q=pl.when(~IS_UNSAMPLED_ROW).then("p"))
    assert data.fit.n("y", ["p", "q"])["n"].to_list() == [ROW_COUNT - 1] * 2
