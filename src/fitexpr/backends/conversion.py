"""Convert columns, keys and time zones between pandas and polars, with or without pyarrow."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import timedelta, timezone, tzinfo
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from fitexpr.backends.pandas.compat import STRING_DTYPE
from fitexpr.backends.pandas.keys import (
    cast_numbers_losslessly,
    encode_pandas_key,
    fill_missing_with_zero,
    normalize_arrow_and_time_labels,
    to_flat_index,
)
from fitexpr.backends.polars.keys import encode_polars_key
from fitexpr.grouping.keys import Key

SECONDS_PER_HOUR = 3600
DATEUTIL_PREFIX = "dateutil/"


def to_polars_series(column: pd.Series[Any] | pd.Index[Any], name: str) -> pl.Series:
    """Return the pandas `column` as a Series called `name`, with null for any missing value."""
    dtype, values = column.dtype, column.array
    if isinstance(values, pd.Categorical):
        categories = to_polars_series(values.categories, name).alias("")
        return _gather_categories(categories, values.codes).alias(name)
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        if getattr(values.__arrow_array__().type, "tz", None):
            return to_polars_series(normalize_arrow_and_time_labels(to_flat_index(values)), name)
        return pl.from_pandas(pd.Series(values)).alias(name)
    if isinstance(dtype, pd.DatetimeTZDtype):
        time_zone = to_iana_time_zone_name(dtype.tz)
        if time_zone is None:
            raise TypeError(f"polars has no time zone {dtype.tz}: convert {name!r} to a named one")
        utc_times = to_polars_series(pd.DatetimeIndex(values).tz_convert(None), "")
        return utc_times.dt.replace_time_zone("UTC").dt.convert_time_zone(time_zone).alias(name)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        array = column.to_numpy()
        if dtype.name.endswith("[s]"):  # the coarsest time unit in polars is ms
            array = array.astype(f"{dtype.kind}8[ms]")
        return pl.Series(name, array, nan_to_null=True)
    if isinstance(dtype, pd.SparseDtype):
        return to_polars_series(to_flat_index(np.asarray(values)), name)
    if dtype.kind in "biuf":
        series = pl.Series(name, fill_missing_with_zero(values))
        return series.scatter(np.flatnonzero(values.isna()), None)
    return _convert_objects_to_polars(column, name)


def _convert_objects_to_polars(column: pd.Series[Any] | pd.Index[Any], name: str) -> pl.Series:
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in ("mixed", "mixed-integer"):  # polars could coerce these to String or null
        raise TypeError(
            f"column {name!r} must hold numbers, text or times, not {inferred_type} objects"
        )
    objects = column.array.to_numpy(object, na_value=None).tolist()
    if inferred_type == "integer" and any(abs(value) >= 1 << 63 for value in objects if value):
        return pl.Series(name, objects, pl.Int128)
    explicit_dtypes = {"string": pl.String, "mixed-integer-float": pl.Float64}
    return pl.Series(name, objects, explicit_dtypes.get(inferred_type))


def _gather_categories(categories: pl.Series, pandas_codes: Any) -> pl.Series:
    """Return the `categories` at `pandas_codes`, with null for the code -1."""
    return categories.gather(pl.Series(pandas_codes).replace(-1, None))


def to_pandas_index(series: pl.Series) -> pd.Index[Any]:
    """Return `series` as an Index. Integers and booleans with nulls get a nullable dtype."""
    dtype = series.dtype
    if isinstance(dtype, pl.Enum):
        return pd.CategoricalIndex(series.to_list(), dtype.categories.to_list(), ordered=True)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(dtype.time_zone)
    if dtype in (pl.Int128, pl.UInt128):  # numpy has no 128-bit integers
        return to_flat_index(series.to_list(), object)
    if series.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
        values = pd.array(series.fill_null(strategy="zero").to_numpy(writable=True))
        values[series.is_null().to_numpy()] = None
        return to_flat_index(values)
    if dtype.is_nested() or dtype == pl.Date:
        return to_flat_index(pd.Series(series.to_list(), dtype=object))
    return to_flat_index(series.to_numpy(), dtype=STRING_DTYPE if dtype == pl.String else None)


def convert_key_to_other_library(key: Key) -> Key:
    """Return `key` with its pandas labels converted to polars, or the reverse.

    No label changes its value, except that null and NaN become one missing label in pandas.
    """
    key = key.drop_unused_labels()
    if isinstance(key.labels, pd.Index):
        converted = encode_polars_key(_convert_labels_to_polars(key.labels, str(key.name)))
    elif isinstance(key.labels, pl.Series):
        converted = encode_pandas_key(None, _convert_labels_to_pandas(key.labels, key.name))
    else:
        return key
    return replace(converted.take(key.get_label_indices()), name=key.name)


def _convert_labels_to_polars(labels: pd.Index[Any], key_name: str) -> pl.Series:
    values = _get_categories_or_labels(labels)
    if isinstance(labels, pd.CategoricalIndex):
        categories = _convert_labels_to_polars(values, key_name)
        if categories.dtype == pl.String:  # an Enum keeps the order of the categories
            categories = categories.cast(pl.Enum(categories))
        return _gather_categories(categories, labels.codes)
    if isinstance(values, pd.PeriodIndex | pd.IntervalIndex):
        raise TypeError(
            f"the key {key_name!r} has type {values.dtype}: make it text or dates first"
        )
    has_mixed_numbers = pd.api.types.infer_dtype(values.dropna()) == "mixed-integer-float"
    if has_mixed_numbers and cast_numbers_losslessly([values.dropna()]) is None:
        raise TypeError(
            f"the key {key_name!r} mixes floats with integers that Float64 cannot represent"
        )
    if isinstance(values, pd.DatetimeIndex) and values.tz and not to_iana_time_zone_name(values.tz):
        values = values.tz_convert("UTC")
    return to_polars_series(values, key_name).alias("")


def _convert_labels_to_pandas(labels: pl.Series, key_name: object) -> pd.Index[Any]:
    has_nanosecond_times = labels.dtype == pl.Time and (labels.to_physical() % 1000 != 0).any()
    if labels.dtype.is_nested() or has_nanosecond_times:
        raise TypeError(
            f"pandas cannot hold the key {key_name!r}, of type {labels.dtype}: "
            'put a polars state first in a sum, or read with host="polars"'
        )
    return to_pandas_index(labels)


def _get_categories_or_labels(labels: pd.Index[Any]) -> pd.Index[Any]:
    """Return the categories of `labels` if it is categorical, or else `labels`, normalized."""
    values = labels.categories if isinstance(labels, pd.CategoricalIndex) else labels
    return normalize_arrow_and_time_labels(values)


def get_key_metadata(key: Key) -> dict[str, Any]:
    """Return the properties of `key` that a polars column loses, for `restore_key_metadata`."""
    name = key.name.item() if isinstance(key.name, np.integer) else key.name
    metadata = {} if isinstance(name, str) else {"name": name}
    if isinstance(key.labels, pd.CategoricalIndex):
        metadata["ordered"] = bool(key.labels.ordered)
    if isinstance(key.labels, pd.Index):
        time_zone = getattr(_get_categories_or_labels(key.labels), "tz", None)
        if time_zone and (serialized := serialize_time_zone(time_zone)) is not None:
            metadata["zone"] = serialized
    return metadata


def restore_key_metadata(key: Key, metadata: dict[str, Any]) -> Key:
    """Return `key` with the name, time zone and category order in the JSON-decoded `metadata`."""
    labels = key.labels
    if "zone" in metadata and isinstance(labels, pd.DatetimeIndex):
        labels = labels.tz_convert(deserialize_time_zone(metadata["zone"]))
    if "ordered" in metadata and isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(pd.CategoricalDtype(labels.categories, metadata["ordered"]))
    name = metadata.get("name", key.name)
    return replace(key, name=tuple(name) if isinstance(name, list) else name, labels=labels)


def serialize_time_zone(time_zone: tzinfo) -> str | float | None:
    """Return the pandas name of `time_zone`, or else its fixed offset in seconds, or else None."""
    # dateutil exposes only the path of the zone's file, which ends in the name.
    path_pattern = r"tzfile\('(?:.*zoneinfo[^/]*/)?([A-Za-z][\w+/-]*)'\)"
    if match := re.fullmatch(path_pattern, repr(time_zone)):
        return DATEUTIL_PREFIX + match[1]
    # zoneinfo has `key`, and pytz has `zone`.
    name: str | None = getattr(time_zone, "key", None) or getattr(time_zone, "zone", None)
    if name:
        return name
    offset = time_zone.utcoffset(None)
    return None if offset is None else offset.total_seconds()


def deserialize_time_zone(serialized: str | float) -> str | tzinfo:
    """Return a result of `serialize_time_zone` in a form that pandas accepts as `tz`."""
    return serialized if isinstance(serialized, str) else timezone(timedelta(seconds=serialized))


def to_iana_time_zone_name(time_zone: tzinfo) -> str | None:
    """Return the IANA name of `time_zone`, or None. IANA names only offsets of whole hours."""
    serialized = serialize_time_zone(time_zone)
    if serialized is None:
        return None
    if isinstance(serialized, str):
        return serialized.removeprefix(DATEUTIL_PREFIX)
    hours, remainder = divmod(serialized, SECONDS_PER_HOUR)
    if remainder or not -12 <= hours <= 14:
        return None
    return f"Etc/GMT{-hours:+.0f}" if hours else "UTC"
