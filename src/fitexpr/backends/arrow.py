"""Read a column's Arrow buffers in place, where that is faster than its library's own methods.

nanoarrow imports the buffers through the Arrow C stream interface, so pyarrow is not required.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fitexpr.grouping.keys import Key, Labels
from fitexpr.grouping.sorting import invert_permutation
from fitexpr.grouping.string_encoding import (
    OFFSET_LAYOUT,
    VIEW_LAYOUT,
    StringChunk,
    factorize_strings,
)
from fitexpr.runtime.aliases import AnyIntArray, FloatArray, IntArray, OutIntArray
from fitexpr.runtime.intrinsics import load_integer
from fitexpr.runtime.jit import jit_kernel
from fitexpr.runtime.lazy_loading import import_lazily

LAYOUTS = {"vu": VIEW_LAYOUT, "U": OFFSET_LAYOUT}
"""The string layouts that `factorize_strings` reads, by Arrow format string."""

NAN_BITS = int(np.float64(np.nan).view(np.int64))


class StringLabels(NamedTuple):
    """The distinct strings of a column.

    Attributes:
        labels: The strings, in the column's library.
        order: The indices that sort `labels`, with the missing label last.
        has_missing: Whether one of `labels` is missing.
    """

    labels: Labels
    order: AnyIntArray
    has_missing: bool


def encode_arrow_strings(
    name: Hashable, column: Any, take_labels: Callable[[IntArray], StringLabels]
) -> Key | None:
    """Return `column` as a key, or None if its Arrow format is not in `LAYOUTS`.

    `take_labels(row_indices)` returns the strings in those rows. On 1 million rows with 1,000
    labels this is 7.9 times as fast as a polars join, and 5.8 times as fast as `pd.factorize`.
    """
    arrow_format, arrays = _export_arrow_arrays(column)
    if arrow_format not in LAYOUTS:
        return None
    chunks = [_to_string_chunk(array, LAYOUTS[arrow_format]) for array in arrays]
    codes, first_rows = factorize_strings(chunks)
    labels, order, has_missing = take_labels(first_rows)
    missing_index = int(order[-1]) if has_missing else None
    label_ranks = invert_permutation(order)
    return Key(name, labels, codes, missing_index=missing_index, label_ranks=label_ranks)


def fill_nulls_with_nan(series: pl.Series) -> FloatArray:
    """Return a copy of the Float64 `series` with NaN for null.

    With 1% to 10% nulls, this is at least 3.5 times as fast as `Series.to_numpy`.
    """
    bits = np.empty(len(series), np.int64)
    start = 0
    _, arrays = _export_arrow_arrays(series)
    for array in arrays:
        stop = start + array.length
        _, values_address = array.buffers
        validity_address = _get_validity_address(array)
        _copy_with_nan_for_null(bits[start:stop], values_address, validity_address, array.offset)
        start = stop
    return bits.view(np.float64)


def _export_arrow_arrays(column: Any) -> tuple[str, list[Any]]:
    """Return the Arrow format string of `column`, and a nanoarrow `CArray` for each chunk.

    An array's buffer addresses are valid only while the array is referenced.
    """
    stream = import_lazily("nanoarrow").c_array_stream(column)
    return stream.get_schema().format, list(stream)


def _get_validity_address(array: Any) -> int:
    """Return the address of the validity bitmap of `array`, or 0 if it has no nulls."""
    return int(array.buffers[0]) if array.null_count else 0


def _to_string_chunk(array: Any, layout: int) -> StringChunk:
    _, entries_address, *data_addresses = array.buffers
    return StringChunk(
        array.length,
        array.offset,
        _get_validity_address(array),
        entries_address,
        layout,
        np.array(data_addresses, np.int64),
    )


@jit_kernel
def _copy_with_nan_for_null(
    out: OutIntArray, values_address: int, validity_address: int, offset: int
) -> None:
    """Copy the bit patterns of a Float64 Arrow array, from row `offset` on, to `out`.

    A second pass sets the NaN bits in each null row. It reads the validity bitmap in aligned
    32-bit words, without branching on their bits, and bit by bit at both ends.
    """
    for i in range(len(out)):
        out[i] = load_integer(values_address + 8 * (offset + i), np.int64(0))
    row = 0
    while validity_address and row < len(out):
        bit_index = offset + row
        byte_address = validity_address + bit_index // 8
        if bit_index % 32 or row + 32 > len(out):
            is_valid = (load_integer(byte_address, np.uint8(0)) >> (bit_index % 8)) & 1
            if not is_valid:
                out[row] = NAN_BITS
            row += 1
            continue
        validity_word = load_integer(byte_address, np.uint32(0))
        for k in range(32):
            null_mask = ((validity_word >> k) & 1) - 1  # all ones if the row is null, else 0
            out[np.uint64(row + k)] |= null_mask & NAN_BITS
        row += 32
