"""The polars dtypes that are inferred for pandas columns."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil.tz import tzoffset

from fitexpr.backends.pandas.frame import PandasSource


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([1], "uint8"), pl.UInt8),
        (pd.array([1], "Float32"), pl.Float32),
        (pd.array([True], "boolean"), pl.Boolean),
        (pd.arrays.SparseArray([1.0]), pl.Float64),
        (pd.array(["a"], "string"), pl.String),
        (pd.array([1], "int16[pyarrow]"), pl.Int16),
        (pd.array([[1]], pd.ArrowDtype(pa.list_(pa.int64()))), pl.List(pl.Int64)),
        (pd.array([None], pd.ArrowDtype(pa.month_day_nano_interval())), pl.Object),
        (pd.Series(["a"], dtype=object), pl.String),
        (pd.Series([None], dtype=object), pl.String),
        (pd.Series([1, pd.NaT], dtype=object), pl.Int64),
        (pd.Series([1, "a"]), pl.Object),
        (pd.Series([date(2026, 1, 1)]), pl.Date),
        (pd.Series([Decimal(1)]), pl.Decimal),
        (pd.Categorical(["a"]), pl.Categorical),
        (pd.Categorical([1]), pl.Categorical),
        (pd.cut([1], 1), pl.Categorical),
        (np.array([1], "M8[s]"), pl.Datetime),
        (pd.DatetimeIndex(["2026"], tz="Europe/Berlin"), pl.Datetime),
        (pd.DatetimeIndex(["2026"], tz="+05:30"), pl.Datetime),
        (pd.DatetimeIndex(["2026"], tz=tzoffset("odd", 61)), pl.Datetime),
        (np.array([1], "m8[ns]"), pl.Duration),
        (pd.period_range("2026", periods=1, freq="M"), pl.Object),
        (pd.interval_range(0, 1), pl.Object),
        (np.array([1j]), pl.Object),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_polars_dtype_is_inferred_for_every_pandas_dtype(values, expected):
    assert PandasSource(pd.DataFrame({0: values})).get_schema() == {0: expected}


def test_schema_accepts_duplicate_and_tuple_labels():
    df = pd.DataFrame([[1, 2, 3.0]], columns=pd.Index(["a", "a", ("b", 1)]))
    assert PandasSource(df).get_schema() == {"a": pl.Int64, ("b", 1): pl.Float64}
