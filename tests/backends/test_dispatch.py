"""Iterables of batches."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.distributed_cases import assert_frames_close, generate_edge_case_frame

import fitexpr as fx

DATA = generate_edge_case_frame()


@pytest.mark.parametrize("kind", ["polars", "arrow", "csv"])
def test_moments_accepts_polars_arrow_and_pandas_batches(kind):
    data = DATA.sort("g").with_columns(k=pl.when(pl.col("g") != "c").then("k"))  # dtypes vary
    # pandas 3.0's parser can round the last digit wrongly, and can read an empty integer as 0.
    converters = {"y": float, "p": float, "k": lambda text: int(text) if text else float("nan")}
    batches = {
        "polars": lambda: iter([data[:0], *data.iter_slices(100)]),
        "arrow": lambda: data.to_arrow().to_reader(100),
        "csv": lambda: pd.read_csv(
            io.StringIO(data.write_csv()), chunksize=100, converters=converters
        ),
    }
    actual = fx.moments(batches[kind](), "y", "p", by=["g", "k"], weights="w").summary()
    actual = pl.from_pandas(actual.reset_index()).cast({"k": pl.Int64}) if kind == "csv" else actual
    assert_frames_close(actual, data.fit.summary("y", "p", by=["g", "k"], weights="w"))


def test_many_batches_keep_precision_at_large_offset():
    batch = pl.DataFrame({"y": 1e9 + np.array([0.0, 0.25]), "p": 1e9})
    assert fx.moments([batch] * 1000, "y", "p").summary(metrics="sst").item() == pytest.approx(
        31.25, 1e-13
    )


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "no batches"),
        (DATA, TypeError, "for one frame"),
        ([(1, 2)], TypeError, "not tuple"),
        ([DATA, DATA.to_pandas()], TypeError, "all be pandas"),
    ],
)
def test_invalid_batches_raise(batches, error, message):
    with pytest.raises(error, match=message):
        fx.moments(batches, "y", "p")
