"""Evaluation of filter conditions and computed keys on the keys of a state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple, TypeAlias

import pandas as pd
import polars as pl

from fitexpr.backends.conversion import convert_key_to_other_library, to_iana_time_zone_name
from fitexpr.backends.pandas.expressions import is_pandas_expression
from fitexpr.backends.pandas.frame import PandasSource, to_pandas_frame
from fitexpr.backends.pandas.keys import decode_pandas_key
from fitexpr.backends.polars.frame import PolarsSource, to_polars_frame
from fitexpr.core.arguments import expand_keys
from fitexpr.core.binning import Bins
from fitexpr.core.columns import is_column_label
from fitexpr.core.protocols import DataSource
from fitexpr.core.tables import ResultTable
from fitexpr.core.validation import format_unknown_name_message
from fitexpr.grouping.keys import Key
from fitexpr.runtime.aliases import BoolArray, Column

LibraryName: TypeAlias = Literal["polars", "pandas"]


class Library(NamedTuple):
    """The `DataSource` class of a dataframe library, and its converter for result tables."""

    source_type: type[DataSource]
    to_frame: Callable[[ResultTable], Any]


LIBRARIES = {
    "polars": Library(PolarsSource, to_polars_frame),
    "pandas": Library(PandasSource, to_pandas_frame),
}


class KeyFrame(NamedTuple):
    """The keys of a state, viewed as a frame with one row for each of the state's rows.

    Attributes:
        keys: The keys that the user named, without those of slices and models.
        library: The library that the labels of `keys` belong to.
    """

    keys: Sequence[Key]
    library: LibraryName

    def resolve_key(self, column: Column) -> Key:
        """Return the key that `column` names, or computes as an expression, bins or a function."""
        if is_column_label(column):
            names = [str(key.name) for key in self.keys]
            if str(column) not in names:
                raise ValueError(format_unknown_name_message("key", str(column), names))
            return self.keys[names.index(str(column))]
        source = self._build_source(column)
        (column,) = expand_keys(source, [_call_if_function(column, source)])
        key = source.encode_key(column)
        return key if source.library == self.library else convert_key_to_other_library(key)

    def evaluate_condition(self, condition: Column) -> BoolArray:
        """Return a mask of the rows where `condition` is true. A missing value counts as false."""
        source = self._build_source(condition)
        column = _call_if_function(condition, source)
        if (dtype := source.get_dtype(column)) != pl.Boolean:
            raise TypeError(f"a filter must be true or false, not {dtype}")
        mask: BoolArray = source.make_float_reader(column)(0, source.row_count) == 1
        return mask

    def find_rows_with_key_value(self, key_name: str, value: Any) -> BoolArray:
        """Return a mask of the rows whose key equals `value`. None selects the missing label."""
        key = self.resolve_key(key_name)
        if pd.api.types.is_list_like(value):
            raise TypeError(
                f"{key_name}= takes one value, got a {type(value).__name__}: "
                "for several, filter with is_in"
            )
        if pd.isna(value):
            return key.with_nan_as_missing().get_missing_mask()
        if self.library == "pandas":
            return self.evaluate_condition(_evaluate_pandas_key_equality(key, key_name, value))
        return self.evaluate_condition(pl.selectors.by_name(key_name).as_expr() == pl.lit(value))

    def _build_source(self, column: Column) -> PolarsSource | PandasSource:
        """Return the keys as a source of the library that can evaluate `column`."""
        if not self.keys:
            raise ValueError("this state has no keys: pass by= to moments")
        expression = column.column if isinstance(column, Bins) else column
        library, keys = self.library, self.keys
        if isinstance(expression, pl.Expr) and library == "pandas":
            library = "polars"
            keys = list(
                map(_convert_key_library_keeping_time_zone, self._find_input_keys(expression))
            )
        elif is_pandas_expression(expression) and library == "polars":
            library = "pandas"
            keys = list(map(_convert_key_library_keeping_time_zone, keys))
        if library == "polars":
            return PolarsSource(to_polars_frame(ResultTable(list(keys), {})))
        return PandasSource(pd.DataFrame({key.name: decode_pandas_key(key) for key in keys}))

    def _find_input_keys(self, expression: pl.Expr) -> Sequence[Key]:
        """Return the keys that `expression` reads, or all keys if its inputs are not key names.

        The other keys may have types that polars cannot hold.
        """
        input_names = set(expression.meta.root_names())
        input_keys = [key for key in self.keys if str(key.name) in input_names]
        return input_keys if input_keys and len(input_keys) == len(input_names) else self.keys


def _call_if_function(column: Column, source: PolarsSource | PandasSource) -> Column:
    """Return `column`, or its result on the frame of `source` if it is a function."""
    is_function = callable(column) and not is_pandas_expression(column)
    return column(source.data) if is_function else column


def _evaluate_pandas_key_equality(key: Key, key_name: str, value: Any) -> pd.Series[bool]:
    """Return `key == value`, or raise TypeError if the types can never be equal."""
    labels = pd.Series(decode_pandas_key(key))
    first_label = next(iter(labels.dropna().iloc[:1].tolist()), None)
    is_typed = first_label is not None and labels.dtype != object
    if isinstance(first_label, date):  # In pandas a date does not equal its midnight.
        labels = pd.to_datetime(labels)
        value = pd.Timestamp(value)
        if not value.tz:
            value = value.tz_localize(labels.dt.tz)
        elif not labels.dt.tz:
            raise TypeError(f"the key {key_name!r} has no time zone, unlike {value}")
    elif is_typed and isinstance(first_label, str) != isinstance(value, str):
        raise TypeError(f"the key {key_name!r} holds values such as {first_label!r}, not {value!r}")
    is_equal: pd.Series[bool] = labels == value
    return is_equal


def _convert_key_library_keeping_time_zone(key: Key) -> Key:
    """Return `key` in the other library, or raise TypeError if that would change its time zone."""
    time_zone = getattr(key.labels, "tz", None)
    if time_zone and not to_iana_time_zone_name(time_zone):
        raise TypeError(
            f"polars has no time zone {time_zone}, which the key {key.name!r} is in: "
            "use a function of the keys in place of a polars expression"
        )
    return convert_key_to_other_library(key)
