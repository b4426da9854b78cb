"""Keys of every type, and small frames to group by them."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl

LABELS = {
    "int": pl.Series([5, -2, 9]),
    "int8": pl.Series([127, -128, 0], dtype=pl.Int8),
    "sparse": pl.Series([2**63 - 1, -(2**63), 0]),
    "uint64": pl.Series([2**64 - 1, 3, 2**63], dtype=pl.UInt64),
    "int128": pl.Series([2**100, 3, -1], dtype=pl.Int128),
    "bool": pl.Series([True, False, True]),
    "float": pl.Series([0.5, -1.5, float("inf")]),
    "decimal": pl.Series([Decimal("1.5"), Decimal("-2"), Decimal("0.1")]),
    "text": pl.Series(["zebra", "", "東京 is a label longer than twelve bytes"]),
    "categorical": pl.Series(["z", "a", "m"], dtype=pl.Categorical),
    "enum": pl.Series(["low", "high", "mid"], dtype=pl.Enum(["low", "unused", "mid", "high"])),
    "date": pl.Series([date(2024, 3, 1), date(1960, 1, 1), date(2024, 3, 2)]),
    "zoned": pl.Series([datetime(2024, 3, d) for d in (3, 1, 2)]).dt.replace_time_zone(
        "Asia/Tokyo"
    ),
    "duration": pl.Series([timedelta(3), timedelta(-1), timedelta(0)]),
    "time": pl.Series([time(3), time(1), time(2)]),
    "struct": pl.Series([{"a": 2}, {"a": 1}, {"a": 3}]),
}


def sample_keyed_frame(row_count, **keys):
    """Return random columns `y` and `p`, and a column sampled from each of the labels `keys`."""
    rng = np.random.default_rng(row_count)
    columns = {
        name: labels.gather(rng.integers(0, len(labels), row_count))
        for name, labels in keys.items()
    }
    return pl.DataFrame(
        {**columns, "y": rng.normal(size=row_count), "p": rng.normal(size=row_count)}
    )


def aggregate_with_polars(data, by):
    """Return the expected `n` and `sse` of each group, sorted by key."""
    sse = ((pl.col("y") - pl.col("p")) ** 2).sum()
    return data.group_by(by).agg(n=pl.len().cast(pl.Int64), sse=sse).sort(by, nulls_last=True)


TWO_MODELS = pl.DataFrame(
    {
        "case": range(7),
        "g": list("aaaabbb"),
        "y": [1, 2, 3, 100, 1, 2, 3],
        "zed": [1, 2, 4, 0, 1, 2, 5],
        "shy": [1, 2, 3, None, None, None, None],
    }
)
