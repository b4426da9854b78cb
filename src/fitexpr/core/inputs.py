"""Column data that a backend hands to an operation, and the rule for which rows are used."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fitexpr.core.validation import is_number
from fitexpr.runtime.aliases import BlockReader, BoolArray, Column, FloatArray
from fitexpr.runtime.threads import map_blocks_in_threads

PRIMARY_ROLES = ("truth", "pred", "weights")
"""A row is missing if one of these inputs is. Other inputs are auxiliary: some metrics use them."""

PRED_COMPANION_PREFIX = "pred."
"""The name prefix of an input that is derived with the prediction, and is missing where that is."""

ColumnKind: TypeAlias = Literal["quantity", "text", "ranked", "other"]
"""In order: plain numbers or times; text, also inside categories or structs; categories with a
declared order; and the rest, such as booleans and unordered categories of numbers."""

LogicalType: TypeAlias = Literal[
    "number", "date", "datetime", "zoned datetime", "duration", "time of day"
]


@dataclass(frozen=True)
class ExactColumn:
    """A column of numbers, booleans or times, without conversion to Float64.

    Attributes:
        values: Numbers in their original dtype, or as Python objects beyond 64 bits. Times are
            Int64 ticks, since the Unix epoch if they have a date.
        missing_mask: The rows that are null, NaN or NaT. Their `values` are arbitrary.
        logical_type: What the values represent.
        tick_nanoseconds: The length of one tick of a time.
        time_zone: The zone of a zoned datetime.
    """

    values: NDArray[Any]
    missing_mask: BoolArray
    logical_type: LogicalType = "number"
    tick_nanoseconds: int = 1
    time_zone: tzinfo | None = None

    @property
    def has_date(self) -> bool:
        """Whether the values are dates or datetimes."""
        return self.logical_type in ("date", "datetime", "zoned datetime")


class RowMasks(NamedTuple):
    """Which rows are missing and which are used. A complete row of weight 0 is neither."""

    is_missing: BoolArray
    is_used: BoolArray


@dataclass
class InputRows:
    """The numeric input columns of one operation, which are read a block at a time.

    Attributes:
        row_count: The length of each column.
        readers: A reader for `truth`, and optionally for `pred`, `weights` and auxiliary columns.
        weights_name: What error messages call the weights.
    """

    row_count: int
    readers: Mapping[str, BlockReader]
    weights_name: str = "weights"

    def read_block(self, start: int, stop: int) -> dict[str, FloatArray]:
        """Return rows `start` to `stop` of every column, by role. `pred` defaults to `truth`."""
        block = {role: reader(start, stop) for role, reader in self.readers.items()}
        block.setdefault("pred", block["truth"])
        return block

    def classify_rows(
        self,
        start: int,
        stop: int,
        required_values: Sequence[FloatArray] = (),
        weight_check_mask: BoolArray | bool = True,
    ) -> RowMasks:
        """Return which of the rows `start` to `stop` are missing and which are used.

        A row is missing if a primary input or any of `required_values` is NaN. The other rows that
        `weight_check_mask` selects must have valid weights. Rows of weight 0 are not used.
        """
        roles = [role for role in PRIMARY_ROLES if role in self.readers]
        block = {role: self.readers[role](start, stop) for role in roles}
        is_missing = np.zeros(stop - start, np.bool_)
        for values in (*block.values(), *required_values):
            is_missing |= np.isnan(values)
        is_complete = ~is_missing
        if "weights" not in block:
            return RowMasks(is_missing, is_complete)
        if weight_check_mask is not False:
            self.check_weights(block["weights"][is_complete & weight_check_mask])
        return RowMasks(is_missing, is_complete & (block["weights"] != 0))

    def get_usable_mask(self, auxiliary_names: Sequence[str] = ()) -> BoolArray:
        """Flag the used rows that also have `auxiliary_names`, without validating the weights."""
        is_usable = np.empty(self.row_count, np.bool_)

        def classify_block(start: int, stop: int) -> None:
            auxiliary_values = [self.readers[name](start, stop) for name in auxiliary_names]
            masks = self.classify_rows(start, stop, auxiliary_values, weight_check_mask=False)
            is_usable[start:stop] = masks.is_used

        map_blocks_in_threads(classify_block, self.row_count)
        return is_usable

    def with_truth_missing_where(self, is_dropped: BoolArray) -> InputRows:
        """Return these inputs with the truth missing wherever `is_dropped`."""
        read_truth = self.readers["truth"]

        def read_masked_truth(start: int, stop: int) -> FloatArray:
            return np.where(is_dropped[start:stop], np.nan, read_truth(start, stop))

        return self.with_readers(truth=read_masked_truth)

    def slice_rows(self, rows: range) -> InputRows:
        """Return the inputs of the consecutive `rows`."""

        def offset_reader(reader: BlockReader) -> BlockReader:
            return lambda start, stop: reader(rows.start + start, rows.start + stop)

        readers = {role: offset_reader(reader) for role, reader in self.readers.items()}
        return replace(self, row_count=len(rows), readers=readers)

    def with_readers(self, **readers: BlockReader) -> InputRows:
        """Return these inputs with `readers` added or replaced, by role."""
        return replace(self, readers={**self.readers, **readers})

    def check_weights(self, weights: FloatArray) -> None:
        """Raise ValueError if any of the complete rows' `weights` is negative or infinite."""
        check_weights(weights, self.weights_name)


def check_weights(weights: FloatArray, name: str) -> None:
    """Raise ValueError, citing `name`, if any of `weights` is negative or infinite."""
    invalid_weights = weights[(weights < 0) | (weights == np.inf)]
    if len(invalid_weights):
        raise ValueError(f"{name} must be finite and not negative, got {invalid_weights[0]}")


def make_array_reader(values: NDArray[Any]) -> BlockReader:
    """Return a reader of numeric `values`. It does not copy contiguous Float64."""
    if values.dtype == np.float64 and values.flags.c_contiguous and values.flags.aligned:
        return lambda start, stop: values[start:stop]
    return lambda start, stop: values[start:stop].astype(np.float64)


def make_constant_reader(value: float) -> BlockReader:
    """Return a reader of a column in which every row is `value`."""
    return lambda start, stop: np.full(stop - start, value)


def find_constant_inputs(
    inputs: Mapping[str, Column], get_column_labels: Callable[[], Iterable[Hashable]] = tuple
) -> dict[str, float]:
    """Return the auxiliary `inputs` that are numbers, as in `scale=1.5`, by role.

    If any of `get_column_labels()` is a number, then numbers name columns, and none is a constant.
    """
    constants = {
        role: float(column)
        for role, column in inputs.items()
        if role not in PRIMARY_ROLES and is_number(column)
    }
    return {} if constants and any(map(is_number, get_column_labels())) else constants
