"""Encode pandas columns as keys, decode keys as indexes, and unify the labels of several parts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from fitexpr.backends.arrow import StringLabels, encode_arrow_strings
from fitexpr.core.merging import merge_category_orders
from fitexpr.core.validation import make_key_dtype_mismatch_error
from fitexpr.grouping.integer_encoding import encode_integer_key, sample_evenly
from fitexpr.grouping.keys import Key
from fitexpr.runtime.aliases import AnyIntArray, BoolArray, IntArray

NAT_TICKS = np.iinfo(np.int64).min
TIME_UNITS_FINEST_FIRST = ("ns", "us", "ms", "s")
INTEGER_OR_FLOAT_INFERRED_TYPES = {"integer", "floating", "mixed-integer-float"}

SeriesOrIndex: TypeAlias = "pd.Series[Any] | pd.Index[Any]"


def to_flat_index(values: Any, dtype: Any = None) -> pd.Index[Any]:
    """Return `values` as an Index. Tuples do not become a MultiIndex."""
    index: pd.Index[Any] = pd.Index(values, dtype=dtype, tupleize_cols=False)
    return index


def fill_missing_with_zero(values: Any) -> NDArray[Any]:
    """Return the nullable or Arrow-backed numbers in `values` as numpy, with 0 for missing."""
    numpy_dtype = values.dtype.numpy_dtype
    filled: NDArray[Any] = values.to_numpy(numpy_dtype, na_value=numpy_dtype.type(0).item())
    return filled


def normalize_arrow_and_time_labels(labels: pd.Index[Any]) -> pd.Index[Any]:
    """Return `labels` with Arrow dictionaries decoded, and with times in pandas' native dtypes."""
    if labels.dtype == object and infer_dtype(labels.dropna()) in ("datetime", "timedelta"):
        times = labels.infer_objects()
        has_mixed_zones = times.dtype == object and getattr(times.dropna()[0], "tzinfo", None)
        return pd.to_datetime(times, utc=True) if has_mixed_zones else times
    if not isinstance(labels.array, pd.arrays.ArrowExtensionArray):
        return labels
    chunks = labels.array.__arrow_array__()
    if str(chunks.type).startswith("dictionary"):
        decoded = pd.arrays.ArrowExtensionArray(chunks.cast(chunks.type.value_type))
        return normalize_arrow_and_time_labels(to_flat_index(decoded))
    is_temporal = str(chunks.type).startswith(("timestamp", "duration"))
    return to_flat_index(chunks.to_pandas()) if is_temporal else labels


def append_missing_label(labels: pd.Index[Any]) -> pd.Index[Any]:
    """Return `labels` followed by a missing label, in a nullable dtype if necessary."""
    labels = _to_nullable_index(labels)
    extended = labels.array.take(np.append(np.arange(len(labels)), -1), allow_fill=True)
    return to_flat_index(extended, labels.dtype)


def _to_nullable_index(labels: pd.Index[Any]) -> pd.Index[Any]:
    """Return `labels` in a dtype that a missing value would not coerce to float or object."""
    is_numpy_integer = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biu"
    return to_flat_index(pd.array(labels.to_numpy())) if is_numpy_integer else labels


def encode_pandas_key(name: Hashable, column: SeriesOrIndex) -> Key:
    """Return `column`, of any dtype, as a key called `name`.

    `pd.factorize` is the general encoder. On 1 million rows with 1,000 labels, the specialized
    ones are faster by 60 times for integers and categoricals, 15 for times and 5.8 for strings.
    """
    dtype, values = column.dtype, column.array
    if isinstance(values, pd.Categorical):
        return _encode_categorical(name, values)
    if isinstance(values, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return _encode_times(name, column)
    if dtype.kind in "biu" and not isinstance(dtype, pd.SparseDtype):
        missing_mask = None if isinstance(dtype, np.dtype) else np.asarray(values.isna())
        integers = column.to_numpy() if missing_mask is None else fill_missing_with_zero(values)
        if dtype.kind == "b":
            integers = integers.view(np.uint8)
        if integers.dtype != np.uint64 or integers.max(initial=0) < 1 << 63:
            return _encode_physical_integers(name, integers, missing_mask, column)
    if isinstance(values, pd.arrays.ArrowExtensionArray) and dtype.kind in "OU":
        chunks = values.__arrow_array__()
        has_c_stream = hasattr(chunks, "__arrow_c_stream__")  # added in pyarrow 16
        if has_c_stream and str(chunks.type) in ("string", "large_string"):
            take_labels = partial(_take_string_labels, values)
            key = encode_arrow_strings(name, chunks.cast("large_string"), take_labels)
            return key or _encode_with_factorize(name, column)
        if str(chunks.type).startswith("dictionary"):  # labels would keep the dictionary alive
            return encode_pandas_key(name, normalize_arrow_and_time_labels(to_flat_index(values)))
    return _encode_with_factorize(name, column)


def _encode_categorical(name: Hashable, values: pd.Categorical[Any]) -> Key:
    """Return a key that shares the codes of `values`. The code -1 gets a leading missing label."""
    category_count = len(values.categories)
    min_code = int(values.codes.min(initial=0))
    labels = pd.Categorical.from_codes(np.arange(min_code, category_count), dtype=values.dtype)
    key = Key(name, pd.CategoricalIndex(labels), values.codes, min_code)
    if min_code == 0:
        return key
    return replace(key, missing_index=0, label_ranks=np.roll(np.arange(category_count + 1), 1))


def _encode_times(name: Hashable, column: SeriesOrIndex) -> Key:
    ticks: Any = column.array.view("int64")
    # If a sample has no NaT, skip the scan for it. Any NaT then shows as the first label.
    if sample_evenly(ticks).min(initial=0) > NAT_TICKS:
        key = _encode_physical_integers(name, ticks, None, column)
        if not get_labels_as_pandas_index(key)[:1].isna().any():
            return key
    return _encode_physical_integers(name, ticks, np.asarray(column.array.isna()), column)


def _encode_physical_integers(
    name: Hashable, integers: AnyIntArray, missing_mask: BoolArray | None, column: SeriesOrIndex
) -> Key:
    """Return the key of `column`, whose values are stored as `integers`."""
    dtype = column.dtype
    if missing_mask is None or not missing_mask.any():
        missing_mask = None
    elif missing_mask.all():
        codes = np.zeros(len(integers), np.int8)
        return Key(name, pd.Index(column.array.take([0])), codes, missing_index=0)
    else:
        integers = np.where(missing_mask, integers[missing_mask.argmin()], integers)

    def make_labels(values: IntArray, has_missing: bool) -> pd.Index[Any]:
        labels = pd.Index(values.astype(bool) if dtype.kind == "b" else values).astype(dtype)
        return append_missing_label(labels) if has_missing else labels

    return encode_integer_key(
        name, integers, missing_mask, make_labels, is_any_value_valid=dtype.kind in "iu"
    )


def _take_string_labels(values: Any, row_indices: IntArray) -> StringLabels:
    labels = values.take(row_indices)
    order = labels.argsort(na_position="last")
    return StringLabels(to_flat_index(labels), order, bool(labels.isna().any()))


def _encode_with_factorize(name: Hashable, column: SeriesOrIndex) -> Key:
    codes, uniques = pd.factorize(column, sort=True)
    labels = to_flat_index(uniques, uniques.dtype)
    key_class = Key
    if labels.dtype.kind == "f":
        key_class = _FloatKey
        # 0.0 and -0.0 are one label, which becomes 0.0. With an Arrow dtype they are two.
        if not isinstance(labels.dtype, pd.ArrowDtype):
            labels = to_flat_index(labels + 0.0, labels.dtype)
    elif labels.dtype == object and tuple in map(type, labels[:1]):
        key_class = _TupleKey
    missing_mask = codes < 0
    if not missing_mask.any():
        return key_class(name, labels, codes)
    codes = np.where(missing_mask, len(labels), codes)
    return key_class(name, append_missing_label(labels), codes, missing_index=len(labels))


class _FloatKey(Key):
    """A key of floats. A nullable or Arrow dtype can have both NaN and a missing label."""

    labels: pd.Index[Any]

    def get_missing_mask(self) -> BoolArray:
        return self._get_nan_label_mask()[self.get_label_indices()]

    def with_nan_as_missing(self) -> Key:
        labels = self.labels.where(~self._get_nan_label_mask(), None)
        return _encode_with_factorize(self.name, labels).take(self.get_label_indices())

    def _get_nan_label_mask(self) -> BoolArray:
        mask: BoolArray = np.isnan(self.labels.to_numpy(float, na_value=np.nan))
        return mask


class _TupleKey(Key):
    """A key of tuples. Like a polars struct, a tuple is missing if any of its fields is."""

    def get_missing_mask(self) -> BoolArray:
        tuples = [label if isinstance(label, tuple) else (label,) for label in self.labels]
        label_mask = np.array([any(map(pd.isna, fields)) for fields in tuples], np.bool_)
        return label_mask[self.get_label_indices()]


class _SentinelKey(Key):
    """A MultiIndex level whose missing value has the code -1. The key has a last label for it.

    pandas does not align that code with a NaN that is stored in a categorical level.
    """


def encode_result_index(index: pd.Index[Any]) -> list[Key]:
    """Return a key for each level of a group-by's `index`, as `build_result_index` takes them."""
    if not isinstance(index, pd.MultiIndex):
        return [Key(index.name, index, np.arange(len(index)))]
    return list(map(_encode_index_level, index.names, index.levels, map(np.asarray, index.codes)))


def _encode_index_level(name: Hashable, level: pd.Index[Any], codes: AnyIntArray) -> Key:
    if codes.min(initial=0) >= 0:
        return Key(name, level, codes)
    labels = level.insert(len(level), np.nan)
    return _SentinelKey(name, labels, np.where(codes < 0, len(level), codes.astype(np.int64)))


def build_result_index(keys: Sequence[Key]) -> pd.Index[Any] | None:
    """Return an index with a level for each of `keys`, or None if there are none."""
    if len(keys) <= 1:
        return decode_pandas_key(keys[0]) if keys else None
    # pandas can slice a MultiIndex only if its levels are sorted.
    levels, codes = zip(*(_to_level_and_codes(key.sort_labels()) for key in keys), strict=True)
    return pd.MultiIndex(levels, codes, names=[key.name for key in keys], verify_integrity=False)


def _to_level_and_codes(key: Key) -> tuple[pd.Index[Any], IntArray]:
    level, codes = get_labels_as_pandas_index(key), key.get_label_indices()
    if codes.min(initial=0) < 0:
        level = _to_nullable_index(level)
    if isinstance(key, _SentinelKey) and level[-1:].hasnans:
        return level[:-1], np.where(codes == key.label_count - 1, -1, codes)
    return level, codes


def decode_pandas_key(key: Key) -> pd.Index[Any]:
    """Return the label of each row of `key`. The label index -1 gives a missing value."""
    labels, label_indices = get_labels_as_pandas_index(key), key.get_label_indices()
    if label_indices.min(initial=0) >= 0:
        return labels.take(label_indices).rename(key.name)
    values = _to_nullable_index(labels).array.take(label_indices, allow_fill=True)
    return to_flat_index(values).rename(key.name)


def get_labels_as_pandas_index(key: Key) -> pd.Index[Any]:
    """Return the distinct labels of `key` as a pandas Index."""
    return key.labels if isinstance(key.labels, pd.Index) else to_flat_index(key.labels)


def encode_concatenated_pandas_labels(name: Hashable, parts: Sequence[pd.Index[Any]]) -> Key:
    """Return the key of the concatenated `parts`, in a dtype that changes no label's value."""
    # Missing labels are added back afterwards, or pandas would convert integers to floats.
    is_present = np.concatenate([part.notna() for part in parts])
    non_missing = [part.dropna() for part in parts if part.notna().any()] or [parts[0][:0]]
    if _have_same_dtype_and_inferred_type(non_missing):
        labels = non_missing[0].append(non_missing[1:])
    else:
        labels = _concatenate_mixed_types(name, non_missing)
    label_indices = np.where(is_present, is_present.cumsum() - 1, -1)
    return encode_pandas_key(name, decode_pandas_key(Key(name, labels, label_indices)))


def _have_same_dtype_and_inferred_type(parts: list[pd.Index[Any]]) -> bool:
    dtype, inferred_type = parts[0].dtype, infer_dtype(parts[0])
    return all(part.dtype == dtype and infer_dtype(part) == inferred_type for part in parts)


def _concatenate_mixed_types(name: Hashable, parts: list[pd.Index[Any]]) -> pd.Index[Any]:
    """Concatenate `parts` in a common dtype, which is categorical if all of theirs are."""
    decoded_parts = list(map(_decode_extension_labels, parts))
    cast_parts = _cast_to_common_dtype(decoded_parts)
    if cast_parts is None:
        type_names = (
            f"{infer_dtype(part)} objects" if part.dtype == object else part.dtype
            for part in decoded_parts
        )
        raise make_key_dtype_mismatch_error(name, dict.fromkeys(type_names))
    labels = to_flat_index(pd.concat(map(pd.Series, cast_parts)))
    dtypes = [part.dtype for part in parts if isinstance(part.dtype, pd.CategoricalDtype)]
    if len(dtypes) < len(parts):
        return labels
    categories = _cast_to_common_dtype([_decode_extension_labels(d.categories) for d in dtypes])
    order = categories and merge_category_orders([index.to_list() for index in categories])
    if not order:
        return pd.CategoricalIndex(labels)
    is_ordered = all(dtype.ordered for dtype in dtypes)
    return pd.CategoricalIndex(labels, to_flat_index(order, labels.dtype), ordered=is_ordered)


def _decode_extension_labels(labels: pd.Index[Any]) -> pd.Index[Any]:
    """Return the non-missing `labels` with categoricals decoded and numbers in numpy dtypes."""
    labels = normalize_arrow_and_time_labels(labels)
    if isinstance(labels, pd.CategoricalIndex):
        return _decode_extension_labels(labels.categories.take(labels.codes))
    return to_flat_index(np.asarray(labels)) if labels.dtype.kind in "biuf" else labels


def _cast_to_common_dtype(parts: list[pd.Index[Any]]) -> list[pd.Index[Any]] | None:
    """Return `parts` in one dtype, or None if they differ in kind or no dtype is lossless."""
    inferred_types = set(map(infer_dtype, parts))
    if inferred_types <= INTEGER_OR_FLOAT_INFERRED_TYPES:
        return cast_numbers_losslessly(parts)
    if inferred_types == {"integer", "decimal"}:
        return [to_flat_index(list(map(Decimal, part.to_list()))) for part in parts]
    if len(inferred_types) > 1:
        return None
    if all(isinstance(part, pd.DatetimeIndex | pd.TimedeltaIndex) for part in parts):
        return _cast_times_losslessly(parts)
    if _have_same_dtype_and_inferred_type(parts):
        return parts
    return None if inferred_types == {"period"} else [part.astype(object) for part in parts]


def cast_numbers_losslessly(parts: list[pd.Index[Any]]) -> list[pd.Index[Any]] | None:
    """Return the integers and floats in `parts` in one dtype, or None if that would round any."""
    is_integer = all(infer_dtype(part) == "integer" for part in parts)
    candidate_dtypes = ("int64", "uint64", "object") if is_integer else ("float64",)
    originals = [part.to_numpy(object) for part in parts]  # Python compares int and float exactly
    for dtype in candidate_dtypes:
        with suppress(OverflowError):
            cast_parts = [part.to_numpy().astype(dtype) for part in parts]
            if all(
                ((cast.astype(object) == original) | pd.isna(original)).all()
                for cast, original in zip(cast_parts, originals, strict=True)
            ):
                return [to_flat_index(cast, dtype) for cast in cast_parts]
    return None


def _cast_times_losslessly(parts: list[Any]) -> list[pd.Index[Any]] | None:
    """Return `parts` in one unit and time zone, or None if that is lossy or only some are naive."""
    time_zones = [getattr(part, "tz", None) for part in parts]
    if len({time_zone is None for time_zone in time_zones}) > 1:
        return None
    if time_zones[0] is not None:
        parts = [part.tz_convert(time_zones[0]) for part in parts]
    for unit in sorted({part.unit for part in parts}, key=TIME_UNITS_FINEST_FIRST.index):
        with suppress(ValueError):  # a time is outside the range of `unit`
            cast_parts = [part.as_unit(unit) for part in parts]
            if all(
                cast.as_unit(original.unit).equals(original)
                for cast, original in zip(cast_parts, parts, strict=True)
            ):
                return cast_parts
    return None
