"""Infer and classify the dtypes of pandas and polars columns, and read their values exactly."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from datetime import tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray

from fitexpr.backends.arrays import NUMERIC_INFERRED_TYPES
from fitexpr.backends.conversion import to_polars_series
from fitexpr.core.inputs import ColumnKind, ExactColumn, LogicalType
from fitexpr.core.temporal import NANOSECONDS_PER_UNIT
from fitexpr.runtime.aliases import BoolArray

# An "inferred type" is a result of `pd.api.types.infer_dtype`.
_POLARS_DTYPE_BY_INFERRED_TYPE: dict[str, pl.DataType] = {
    "string": pl.String(),
    "bytes": pl.Binary(),
    "boolean": pl.Boolean(),
    "integer": pl.Int64(),
    "floating": pl.Float64(),
    "mixed-integer-float": pl.Float64(),
    "decimal": pl.Decimal(),
    "date": pl.Date(),
    "datetime": pl.Datetime(),
    "time": pl.Time(),
    "timedelta": pl.Duration(),
}
_DATETIME_INFERRED_TYPES = {"datetime", "datetime64"}
_DURATION_INFERRED_TYPES = {"timedelta", "timedelta64"}
_NUMERIC_OR_TEMPORAL_INFERRED_TYPES = {
    "date",
    "time",
    "period",
    *_DATETIME_INFERRED_TYPES,
    *_DURATION_INFERRED_TYPES,
    *NUMERIC_INFERRED_TYPES,
}


def infer_polars_schema(frame: pd.DataFrame) -> dict[Hashable, pl.DataType]:
    """Return the polars dtype for each label of `frame`. A repeated label has its last dtype."""
    return {label: infer_polars_dtype(column) for label, column in frame.items()}


def infer_polars_dtype(column: pd.Series[Any] | pd.Index[Any]) -> pl.DataType:
    """Return the polars dtype nearest to that of `column`, or Object if there is none.

    Only a column of dtype object is scanned.
    """
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return pl.Categorical()
    if dtype.name == "object":
        non_missing = column.dropna()
        inferred_type = pd.api.types.infer_dtype(non_missing) if len(non_missing) else "string"
        return _POLARS_DTYPE_BY_INFERRED_TYPE.get(inferred_type, pl.Object())
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        return pl.Object()
    try:
        return to_polars_series(column.take([]), "").dtype
    except (Exception, pl.exceptions.PanicException):  # any library may add an extension dtype
        return pl.Datetime(time_zone="UTC") if dtype.kind == "M" else pl.Object()


def classify_polars_dtype(dtype: pl.DataType) -> ColumnKind:
    """Return the kind of values that a polars column of `dtype` holds."""
    if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Null:
        return "quantity"
    if dtype == pl.Enum:
        return "ranked"
    return "text" if _contains_string_or_binary_dtype(dtype) else "other"


def _contains_string_or_binary_dtype(dtype: Any) -> bool:
    """Return whether `dtype`, or one nested in it, holds strings or bytes."""
    if isinstance(dtype, pl.Struct):
        return any(_contains_string_or_binary_dtype(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List | pl.Array):
        return _contains_string_or_binary_dtype(dtype.inner)
    return dtype in (pl.String, pl.Categorical, pl.Binary)


def classify_pandas_column(series: pd.Series[Any]) -> ColumnKind:
    """Return the kind of values that `series` holds."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.ordered:
            return "ranked"
        return "text" if classify_pandas_column(pd.Series(dtype.categories)) == "text" else "other"
    if isinstance(dtype, pd.ArrowDtype):
        if dtype.kind == "M":
            return "quantity"
        kind = classify_polars_dtype(to_polars_series(series[:0], "").dtype)
        if kind in ("text", "ranked"):
            return "text"
        return "other" if str(dtype).startswith("dictionary") else kind
    inferred_type = _infer_value_type(series)
    if inferred_type in _NUMERIC_OR_TEMPORAL_INFERRED_TYPES:
        return "other" if inferred_type == "boolean" else "quantity"
    is_text = inferred_type in ("string", "bytes") or any(map(_contains_string_or_bytes, series))
    return "text" if is_text else "other"


def _contains_string_or_bytes(value: Any) -> bool:
    """Return whether `value` is a string or bytes, or a tuple that contains one."""
    if isinstance(value, tuple):
        return any(map(_contains_string_or_bytes, value))
    return isinstance(value, str | bytes)


def _infer_value_type(series: pd.Series[Any]) -> str:
    return pd.api.types.infer_dtype(series.dropna() if series.dtype == object else series)


def read_polars_exact_values(series: pl.Series) -> ExactColumn | None:
    """Return the numbers, booleans or times in `series`, or None for any other dtype."""
    dtype = series.dtype
    missing_mask = series.is_null().to_numpy()
    if dtype.is_temporal():
        return _read_polars_times(series, missing_mask)
    if isinstance(dtype, pl.Decimal) or dtype == pl.Null:
        series = series.cast(pl.Int128 if getattr(dtype, "scale", None) == 0 else pl.Float64)
    if series.dtype.is_float():
        values = series.to_numpy()
        return ExactColumn(values, np.isnan(values))
    if not (series.dtype.is_integer() or dtype == pl.Boolean):
        return None
    series = series.fill_null(strategy="zero")
    if series.dtype in (pl.Int128, pl.UInt128):
        if not series.is_between(-(2**62), 2**62).all():
            return ExactColumn(np.array(series.to_list(), object), missing_mask)
        series = series.cast(pl.Int64)
    return ExactColumn(series.to_numpy(), missing_mask)


def _read_polars_times(series: pl.Series, missing_mask: BoolArray) -> ExactColumn:
    dtype = series.dtype
    ticks = series.to_physical().fill_null(0).cast(pl.Int64).to_numpy()
    if isinstance(dtype, pl.Datetime):
        time_zone = ZoneInfo(dtype.time_zone) if dtype.time_zone else None
        return _make_datetime_column(ticks, missing_mask, dtype.time_unit, time_zone)
    if isinstance(dtype, pl.Duration):
        return ExactColumn(ticks, missing_mask, "duration", NANOSECONDS_PER_UNIT[dtype.time_unit])
    if dtype == pl.Date:
        return ExactColumn(ticks, missing_mask, "date", NANOSECONDS_PER_UNIT["day"])
    return ExactColumn(ticks, missing_mask, "time of day")


def read_pandas_exact_values(series: pd.Series[Any]) -> ExactColumn | None:
    """Return the numbers, booleans or times in `series` or its categories, or else None."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _read_categorical_values(series)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return ExactColumn(series.to_numpy(), series.isna().to_numpy())
    if isinstance(dtype, pd.ArrowDtype):
        if getattr(dtype.pyarrow_dtype, "tz", None) is None:
            return read_polars_exact_values(to_polars_series(series, ""))
        return _read_datetime_or_timedelta_index(
            pd.DatetimeIndex(series)
        )  # polars lacks some Arrow time zones
    inferred_type = _infer_value_type(series)
    if inferred_type == "period":
        return _read_datetime_or_timedelta_index(pd.PeriodIndex(series).to_timestamp())
    if inferred_type in _DATETIME_INFERRED_TYPES:
        return _read_datetime_or_timedelta_index(pd.DatetimeIndex(series))
    if inferred_type in _DURATION_INFERRED_TYPES:
        return _read_datetime_or_timedelta_index(pd.TimedeltaIndex(series))
    if inferred_type == "date":
        return _read_date_objects(series)
    if inferred_type in _NUMERIC_OR_TEMPORAL_INFERRED_TYPES:
        return read_polars_exact_values(to_polars_series(series, ""))
    return None


def _read_categorical_values(series: pd.Series[Any]) -> ExactColumn | None:
    categories = read_pandas_exact_values(pd.Series(series.cat.categories))
    if categories is None:
        return None
    codes = series.cat.codes.to_numpy()
    # The code -1, for a missing value, selects the appended zero.
    values = np.append(categories.values, np.zeros(1, categories.values.dtype))[codes]
    return replace(categories, values=values, missing_mask=codes < 0)


def _read_date_objects(series: pd.Series[Any]) -> ExactColumn:
    times = _read_datetime_or_timedelta_index(pd.DatetimeIndex(series.astype("datetime64[us]")))
    ticks_per_day = NANOSECONDS_PER_UNIT["day"] // times.tick_nanoseconds
    days, time_of_day = np.divmod(times.values, ticks_per_day)
    if time_of_day[~times.missing_mask].any():  # pandas infers "date" for dates with datetimes too
        return times
    return ExactColumn(days, times.missing_mask, "date", NANOSECONDS_PER_UNIT["day"])


def _read_datetime_or_timedelta_index(index: Any) -> ExactColumn:
    """Return the ticks of `index`, which is a DatetimeIndex or a TimedeltaIndex."""
    ticks, missing_mask = index.array.view("int64"), index.isna()
    if isinstance(index, pd.TimedeltaIndex):
        return ExactColumn(ticks, missing_mask, "duration", NANOSECONDS_PER_UNIT[index.unit])
    return _make_datetime_column(ticks, missing_mask, index.unit, index.tz)


def _make_datetime_column(
    ticks: NDArray[Any], missing_mask: BoolArray, time_unit: str, time_zone: tzinfo | None
) -> ExactColumn:
    logical_type: LogicalType = "datetime" if time_zone is None else "zoned datetime"
    tick_nanoseconds = NANOSECONDS_PER_UNIT[time_unit]
    return ExactColumn(ticks, missing_mask, logical_type, tick_nanoseconds, time_zone)
