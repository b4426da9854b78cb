"""Case matching between models, and the pivot from long to wide data.

A case is one observation to predict. Wide data has one row per case and a column per model or
quantile level. Long data has one row per case and model or level.

A case is complete if every model that participates in its group predicts it. A model with no
prediction in a group does not participate there, so it removes no case from the other models.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fitexpr.grouping.groups import count_rows_by_group, group_by_keys, make_key_from_codes
from fitexpr.grouping.keys import Key
from fitexpr.runtime.aliases import (
    AnyIntArray,
    BoolArray,
    CodeArray,
    FloatArray,
    FloatMatrix,
    IntArray,
)


def is_case_incomplete(
    prediction_counts: AnyIntArray, group_codes: AnyIntArray, model_counts: IntArray
) -> BoolArray:
    """Return whether each case has fewer predictions than its group has participating models.

    Args:
        prediction_counts: The number of models that predict each case.
        group_codes: The group of each case. A case with code -1 is never incomplete.
        model_counts: The number of participating models in each group.
    """
    is_incomplete: BoolArray = prediction_counts < np.append(model_counts, 0)[group_codes]
    return is_incomplete


def find_incomplete_wide_cases(
    usable_masks: Sequence[BoolArray], group_codes: CodeArray, group_count: int
) -> tuple[BoolArray, IntArray]:
    """Return the mask of incomplete rows, and the usable row counts by model and group.

    `usable_masks` has one row mask per model.
    """
    usable_counts = np.array(
        [count_rows_by_group(group_codes[mask], group_count) for mask in usable_masks]
    )
    prediction_counts = np.sum(usable_masks, axis=0, dtype=np.min_scalar_type(len(usable_masks)))
    model_counts = np.count_nonzero(usable_counts, axis=0)
    return is_case_incomplete(prediction_counts, group_codes, model_counts), usable_counts


def encode_long_data_cases(
    group_key: Key, model_key: Key, case_keys: Sequence[Key], is_usable: BoolArray
) -> tuple[CodeArray, int]:
    """Return the case code of each row of long data, and the number of cases.

    Raises:
        ValueError: If a model has two rows for one case of a group.
    """
    case_keys = [key.with_nan_as_missing() for key in case_keys]
    case_codes, case_count, _ = group_by_keys([group_key, *case_keys]).factorize(len(is_usable))
    # Rows with neither a model nor a prediction, such as bare observations, may repeat.
    rows = np.flatnonzero((is_usable | ~model_key.get_missing_mask()) & (group_key.codes >= 0))
    duplicate = find_duplicate_row(
        [make_key_from_codes(case_codes[rows], case_count), model_key.take(rows)]
    )
    if duplicate is not None:
        row = rows[duplicate]
        raise ValueError(
            f"model {model_key.get_label(row)!r} repeats the case "
            f"{format_row_keys(case_keys, row)}: "
            "on= must name enough columns to tell its rows apart"
        )
    return case_codes, case_count


def find_duplicate_row(keys: Sequence[Key]) -> int | None:
    """Return the first row whose combination of `keys` occurs more than once, or None."""
    row_count = len(keys[0].codes)
    codes, distinct_count, _ = group_by_keys(list(keys)).factorize(row_count)
    if distinct_count == row_count:
        return None
    return int(np.argmax(np.bincount(codes)[codes] > 1))


def format_row_keys(keys: Sequence[Key], row: int) -> str:
    """Return the labels of `keys` at `row` as `name=label` pairs, for an error message."""
    return ", ".join(f"{key.name}={key.get_label(row)}" for key in keys)


def pivot_to_wide(
    values: FloatArray,
    case_codes: AnyIntArray,
    case_count: int,
    column_indices: AnyIntArray,
    column_count: int,
) -> FloatMatrix:
    """Return long `values` as a matrix of shape `(column_count, case_count)`.

    Element `i` goes to `[column_indices[i], case_codes[i]]`, or is skipped if its column index is
    -1. A cell that receives no element is NaN.
    """
    wide = np.full((column_count + 1, case_count), np.nan)
    wide[column_indices, case_codes] = values  # index -1 selects the extra row
    return wide[:-1]


def find_first_eligible_row_per_case(
    case_codes: AnyIntArray, case_count: int, is_eligible: BoolArray
) -> IntArray:
    """Return the index of the first eligible row of each case, or -1 if the case has none."""
    representatives = np.full(case_count, -1, np.int64)
    rows = np.flatnonzero(is_eligible)[::-1]  # the last assignment wins
    representatives[case_codes[rows]] = rows
    return representatives


def get_within_case_conflict_mask(
    values: FloatArray, case_codes: AnyIntArray, case_count: int
) -> BoolArray:
    """Return the mask of rows whose value differs from the first of their case, ignoring NaN."""
    has_value = ~np.isnan(values)
    first_values = values[find_first_eligible_row_per_case(case_codes, case_count, has_value)]
    is_conflicting: BoolArray = has_value & (values != first_values[case_codes])
    return is_conflicting
