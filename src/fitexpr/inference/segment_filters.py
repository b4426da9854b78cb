"""The JSON filters that `worst_segments` returns, and their evaluation on a frame.

A filter is a list of conditions that must all hold. It stays valid when a column's type changes
without loss, for example from pandas to polars or from one time unit to another.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil, floor, inf
from typing import Any, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from fitexpr.core.inputs import ExactColumn, LogicalType
from fitexpr.core.protocols import DataSource, Operation
from fitexpr.core.tables import ResultTable
from fitexpr.core.temporal import (
    NANOSECONDS_PER_UNIT,
    SECONDS_PER_DAY,
    floor_to_seconds,
    get_utc_offsets,
)
from fitexpr.grouping.keys import Key
from fitexpr.runtime.aliases import BoolArray, Column

Condition: TypeAlias = dict[str, Any]
"""`column`, with `is` (None for missing) or with one or both of `above` and `up_to`.

A value that is not a number, boolean or string also has a `type`. A time is then in nanoseconds,
and any other label is its string form. A condition may instead be `none_of`, a list of filters.
"""

Number: TypeAlias = int | float | Fraction

_OPERATOR_SETS = ({"is"}, {"above"}, {"up_to"}, {"above", "up_to"})
_TEMPORAL_TYPES = tuple(name for name in get_args(LogicalType) if name != "number")


def build_quantity_condition(
    name: Column, column: ExactColumn, operands: Mapping[str, Any]
) -> Condition:
    """Return a condition on `name`. `operands` maps operators to values in the unit of `column`."""
    if column.logical_type == "number":
        return {"column": name, **operands}
    nanoseconds = {
        operator: value * column.tick_nanoseconds for operator, value in operands.items()
    }
    return {"column": name, "type": column.logical_type, **nanoseconds}


def build_label_condition(name: Column, label: Any) -> Condition:
    """Return the condition that the column `name` equals `label`, which is not a quantity."""
    if isinstance(label, str):
        return {"column": name, "is": str(label)}
    return {"column": name, "type": f"{type(label).__name__} object", "is": str(label)}


@dataclass(frozen=True)
class SegmentFilter(Operation):
    """Computes the column `in_segment`: whether each row meets all `conditions`."""

    is_per_row = True

    conditions: list[Condition]

    @classmethod
    def from_json(cls, text: str) -> SegmentFilter:
        """Parse and validate `text`, a value of the column `filter` of `worst_segments`."""
        with suppress(ValueError, TypeError):
            if _is_valid_filter(conditions := json.loads(text)):
                return cls(conditions)
        raise ValueError(f"expected a value of the column `filter`, not {text!r}")

    @property
    def input_columns(self) -> list[Column]:
        names = [condition["column"] for condition in self._column_conditions]
        names += [name for excluded in self._excluded_filters for name in excluded.input_columns]
        return list(dict.fromkeys(names))

    @property
    def _column_conditions(self) -> list[Condition]:
        return [condition for condition in self.conditions if "none_of" not in condition]

    @property
    def _excluded_filters(self) -> list[SegmentFilter]:
        return [
            SegmentFilter(conditions)
            for condition in self.conditions
            for conditions in condition.get("none_of", ())
        ]

    def compute(self, source: DataSource) -> ResultTable:
        mask = np.ones(source.row_count, np.bool_)
        for excluded in self._excluded_filters:
            mask &= ~excluded.compute(source).columns["in_segment"]
        for condition in self._column_conditions:
            column = source.read_exact_column(condition["column"])
            if column is None:
                mask &= _compute_label_condition_mask(
                    source.encode_key(condition["column"]), condition
                )
            else:
                mask &= _compute_quantity_condition_mask(column, condition)
        return ResultTable([], {"in_segment": mask})


def _is_valid_filter(conditions: Any) -> bool:
    return isinstance(conditions, list) and all(map(_is_valid_condition, conditions))


def _is_valid_condition(condition: Any) -> bool:
    if not isinstance(condition, dict):
        return False
    if list(condition) == ["none_of"]:
        filters = condition["none_of"]
        return isinstance(filters, list) and all(map(_is_valid_filter, filters))
    operands = _get_operands(condition)
    if not isinstance(condition.get("column"), str | int) or set(operands) not in _OPERATOR_SETS:
        return False
    if condition.get("type") in _TEMPORAL_TYPES:
        return all(isinstance(value, int) for value in operands.values())
    if isinstance(operands.get("is"), str):
        return True
    are_numbers = all(  # NaN is not equal to itself
        isinstance(value, int | float) and value == value for value in operands.values()
    )
    return "type" not in condition and (are_numbers or operands == {"is": None})


def _get_operands(condition: Condition) -> dict[str, Any]:
    """Return the values of `condition` by operator: `is`, `above` or `up_to`."""
    return {key: value for key, value in condition.items() if key not in ("column", "type")}


def _build_type_mismatch_error(condition: Condition, column_description: str) -> TypeError:
    return TypeError(
        f"column {condition['column']!r} holds {column_description}, which the condition "
        f"{json.dumps(condition)} cannot test: give it the type that it had in the search"
    )


def _compute_label_condition_mask(key: Key, condition: Condition) -> BoolArray:
    """Return the mask of the rows whose label in `key` meets `condition`."""
    if "is" not in condition or condition.get("type") in _TEMPORAL_TYPES:
        raise _build_type_mismatch_error(condition, "text or other labels")
    expected = condition["is"]
    row_labels = key.get_label_indices()
    used_indices = np.flatnonzero(np.bincount(row_labels, minlength=key.label_count))
    labels = {
        int(i): label
        for i, label in zip(used_indices, key.labels[used_indices], strict=True)
        if i != key.missing_index
    }
    if expected is None:
        matching_indices = [] if key.missing_index is None else [key.missing_index]
    elif isinstance(expected, str):
        label_conditions = {
            i: build_label_condition(condition["column"], label) for i, label in labels.items()
        }
        label_types = [other.get("type") for other in label_conditions.values()]
        if label_types and condition.get("type") not in label_types:
            raise _build_type_mismatch_error(condition, "labels of another type")
        matching_indices = [i for i, other in label_conditions.items() if other == condition]
    else:
        numbers = {i: _parse_number(str(label)) for i, label in labels.items()}
        if None in numbers.values():
            raise _build_type_mismatch_error(condition, "labels that are not all numbers")
        matching_indices = [i for i, number in numbers.items() if number == expected]
    return np.isin(row_labels, matching_indices)


def _parse_number(text: str) -> int | float | None:
    """Return the number or boolean that `text` represents, or None."""
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return {"true": 1, "false": 0}.get(text.lower())


def _compute_quantity_condition_mask(column: ExactColumn, condition: Condition) -> BoolArray:
    """Return the mask of the rows whose number or time in `column` meets `condition`."""
    operands = _get_operands(condition)
    if operands == {"is": None}:
        return column.missing_mask
    logical_type = condition.get("type", "number")
    is_datetime_on_dates = (logical_type, column.logical_type) == ("datetime", "date")
    if logical_type == "date" and column.has_date:
        column = _to_local_dates(column)
    elif logical_type != column.logical_type and not is_datetime_on_dates:
        raise _build_type_mismatch_error(condition, f"a {column.logical_type}")

    values = column.values
    mask = ~column.missing_mask
    for operator, operand in operands.items():
        bound: Any = _parse_number(operand) if isinstance(operand, str) else operand
        if bound is None:
            raise _build_type_mismatch_error(condition, "a number")
        if logical_type != "number":
            bound = Fraction(bound, column.tick_nanoseconds)
        elif (
            isinstance(bound, int)
            and values.dtype.kind == "f"
            and not _is_safe_integer_for_dtype(bound, values.dtype)
        ):
            description = f"{values.dtype}, too coarse for such an integer"
            raise _build_type_mismatch_error(condition, description)
        if operator == "is":
            mask &= _is_equal(values, bound)
        elif operator == "up_to":
            mask &= is_less_equal(values, bound)
        else:
            mask &= ~is_less_equal(values, bound)
    return mask


def _to_local_dates(column: ExactColumn) -> ExactColumn:
    """Return the date of each time in `column`, in the column's time zone."""
    seconds = floor_to_seconds(column.values, column.tick_nanoseconds)
    return replace(
        column,
        values=(seconds + get_utc_offsets(seconds, column.time_zone)) // SECONDS_PER_DAY,
        logical_type="date",
        tick_nanoseconds=NANOSECONDS_PER_UNIT["day"],
        time_zone=None,
    )


def _is_safe_integer_for_dtype(integer: int, dtype: np.dtype[Any]) -> bool:
    """Return whether the float `dtype` distinguishes `integer` from the adjacent integers."""
    return abs(integer) < 1 << (np.finfo(dtype).nmant + 1)


def is_less_equal(values: NDArray[Any], bound: Number) -> BoolArray:
    """Return `values <= bound`, exactly for integers, and in the precision of `values` for floats.

    A Float32 0.1 is therefore at most 0.1.
    """
    if values.dtype.kind == "f":
        return values <= _to_float_type(bound, values.dtype)
    if values.dtype == object:
        return values <= np.array(bound, object)
    if values.dtype == np.bool_:
        values = values.view(np.uint8)
    limits = np.iinfo(values.dtype)
    if not limits.min <= bound < limits.max:
        return np.full(len(values), bound > 0)
    return values <= np.array(floor(bound), values.dtype)


def _is_equal(values: NDArray[Any], number: Number) -> BoolArray:
    """Return `values == number`, with the precision of `is_less_equal`."""
    if values.dtype.kind == "f":
        mask: BoolArray = values == _to_float_type(number, values.dtype)
        return mask
    if not -inf < number < inf:
        return np.zeros(len(values), np.bool_)
    return is_less_equal(values, number) & ~is_less_equal(values, ceil(number) - 1)


def _to_float_type(number: Number, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `number` rounded to the float `dtype`. It is infinite if out of range."""
    with np.errstate(over="ignore"):
        return np.array(number, dtype)
