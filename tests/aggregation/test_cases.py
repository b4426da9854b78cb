"""The pivot from long to wide data, and its checks."""

import numpy as np

from fitexpr.aggregation.cases import (
    find_first_eligible_row_per_case,
    get_within_case_conflict_mask,
    pivot_to_wide,
)

CASE_CODES = np.array([1, 0, 1, 0, 2])


def test_pivot_skips_negative_columns_and_fills_empty_cells_with_nan():
    wide = pivot_to_wide(np.arange(5.0), CASE_CODES, 3, np.array([0, 0, 1, -1, 1]), 2)
    np.testing.assert_array_equal(wide, [[1, 0, np.nan], [np.nan, 2, 4]])


def test_representative_is_first_eligible_row_of_case():
    is_eligible = np.array([True, False, True, True, False])
    assert find_first_eligible_row_per_case(CASE_CODES, 3, is_eligible).tolist() == [3, 0, -1]


def test_conflicting_rows_ignore_nan():
    values = np.array([5, np.nan, 6, 7, np.nan])
    assert np.flatnonzero(get_within_case_conflict_mask(values, CASE_CODES, 3)).tolist() == [2]
