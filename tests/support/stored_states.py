"""The rows behind the files in `fixtures/v1` and `fixtures/v2`, which are never written again."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl

import fitexpr as fx

KEYS = {
    "int": pl.Series([5, -2, None]),
    "id": pl.Series([2**64 - 1, 3, 2**64 - 2], dtype=pl.UInt64),
    "bool": pl.Series([True, False, None]),
    "float": pl.Series([0.5, 0.0, None]),
    "decimal": pl.Series([Decimal("1.5"), Decimal("-2"), None]),
    "text": pl.Series(["東京", "", None]),
    "categorical": pl.Series(["z", "a", None], dtype=pl.Categorical),
    "enum": pl.Series(["low", "high", None], dtype=pl.Enum(["low", "unused", "high"])),
    "date": pl.Series([date(2024, 3, 1), date(1960, 1, 1), None]),
    "zoned": pl.Series([datetime(2024, 3, 1), datetime(2024, 7, 1), None]).dt.replace_time_zone(
        "Europe/Berlin"
    ),
    "duration": pl.Series([timedelta(3), timedelta(-1), None]),
    "time": pl.Series([time(3), time(1), None]),
}
ROWS = pl.DataFrame(KEYS)[np.arange(12) // 4].with_columns(
    case=np.arange(12) // 2,
    who=pl.Series(["zed", "shy"] * 6),
    y=np.arange(12.0) ** 2,
    p=np.arange(12.0) * 9,
    q=pl.Series([None, *range(10), None]),
)
MODELS = {
    "one": {"pred": "p"},
    "wide": {"pred": ["q", "p"]},
    "long": {"pred": "q", "model": "who", "on": "case"},
}
METRICS = ["n", "n_missing", "r2", "mae", "log_cosh"]


def register_loss():
    fx.register_metric("log_cosh", loss=lambda y, p: np.logaddexp(y - p, p - y) - np.log(2))


def get_rows(library):
    if library == "polars":
        return ROWS
    rows = ROWS.to_pandas()
    rows["date"] = pd.Series(ROWS["date"].to_list(), dtype=object)
    return rows


def compute_state(library, models):
    return get_rows(library).fit.moments("y", **MODELS[models], by=list(KEYS), metrics=METRICS)
