"""Detection of lost precision, which gives a fit the status "huge values".

A Gram matrix cannot distinguish an exact linear relation from one that holds only in a few dominant
rows, whose rounding error exceeds all other values. So a state (see `gram.py`) carries two more
numbers for each column:

- Its *noise*: the error of its sum of squares that is known beyond the rounding of the sums, such
  as the error of subtracted fixed effects. It raises the solver's tolerance.
- Its *typical squares*: the total weight times the geometric mean of its nonzero squares, which a
  minority of very large or very small values changes little. They are measured only for fits that
  look perfect or collinear, and are 0 elsewhere.

`has_lost_precision` is the only test. It compares ratios, so no column's unit affects it.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from fitexpr.grouping.groups import sum_sorted_groups
from fitexpr.regression.double_double import load_cell
from fitexpr.runtime.aliases import (
    BoolArray,
    CodeArray,
    FloatArray,
    FloatMatrix,
    IntArray,
    OutFloatArray,
)
from fitexpr.runtime.intrinsics import disable_vectorization
from fitexpr.runtime.jit import jit_helper, jit_inline

DOMINATED_SHARE = 1e-12
"""A few rows dominate a column whose typical squares are below this share of its sum of squares."""

MIN_CONTRIBUTION = 1e-6
"""A column is part of a linear relation if it contributes this share of the sum of squares."""

EFFECT_ROUNDING = (4 * sys.float_info.epsilon) ** 2
"""The squared relative error of a fixed effect that is stored in Float64."""

MAX_NOISE_SHARE = 1e-4
"""The largest acceptable ratio of a demeaned column's noise to its variation within levels."""


@jit_helper
def has_lost_precision(
    state: FloatArray,
    swept_state: FloatArray,
    sums_of_squares: FloatArray,
    dimension: int,
    column: int,
    tolerance: float,
) -> bool:
    """Return whether the relation that explains `column` was verified only on dominant rows.

    The earlier columns, whose slopes are in `swept_state`, leave a residual sum of squares below
    `tolerance`. If the typical squares of a column in that relation are below the tolerance too,
    then cancellation has removed the residuals of the typical rows.
    """
    unresolved_share = min(DOMINATED_SHARE, tolerance / sums_of_squares[column])
    for i in range(1, column + 1):
        slope = load_cell(swept_state, i * dimension + column)[0] if i < column else 1.0
        contribution = slope * sums_of_squares[i] * slope
        typical_squares = load_cell(state, i * dimension)[1]
        if (
            contribution > MIN_CONTRIBUTION * sums_of_squares[column]
            and 0 < typical_squares < unresolved_share * sums_of_squares[i]
        ):
            return True
    return False


class ColumnMagnitudes:
    """Prefix sums of binary exponents, which give the typical squares of any range of rows.

    `columns` has the shape (columns, rows).
    """

    def __init__(self, columns: FloatMatrix) -> None:
        shape = len(columns), columns.shape[1] + 1
        self._exponent_sums = np.zeros(shape, np.int64)
        self._nonzero_counts = np.zeros(shape, np.int64)
        np.cumsum(np.frexp(columns)[1], axis=1, out=self._exponent_sums[:, 1:])
        np.cumsum(columns != 0, axis=1, out=self._nonzero_counts[:, 1:])

    def compute_typical_squares(
        self, starts: IntArray, stops: IntArray, total_weights: FloatArray
    ) -> FloatMatrix:
        """Return one row per range `starts[i]:stops[i]`. An all-zero column gives 0."""
        exponent_sums = self._exponent_sums[:, stops] - self._exponent_sums[:, starts]
        nonzero_counts = self._nonzero_counts[:, stops] - self._nonzero_counts[:, starts]
        with np.errstate(all="ignore"):
            # A value with exponent e lies in [2^(e - 1), 2^e), so its square is about 2^(2e - 1).
            typical_squares = total_weights * np.exp2(2 * exponent_sums / nonzero_counts - 1)
        return np.where(nonzero_counts > 0, typical_squares, 0).T


@jit_helper
def merge_typical_squares(
    target: OutFloatArray, source: FloatArray, dimension: int, source_row_share: float
) -> None:
    """Set the typical squares of the state `target` to those of its union with `source`.

    The result is a geometric mean, weighted by row count. A column that is unmeasured in both
    states stays so, unless one dominates the other: a fill value may be alone in its batch.
    """
    for column in range(1, dimension):
        slot = 2 * column * dimension + 1
        target_square = _get_typical_or_mean_square(target, column, dimension)
        source_square = _get_typical_or_mean_square(source, column, dimension)
        smaller, larger = min(target_square, source_square), max(target_square, source_square)
        is_measured = target[slot] + source[slot] > 0
        if smaller > 0 and (is_measured or smaller < DOMINATED_SHARE * larger):
            mean = target_square ** (1 - source_row_share) * source_square**source_row_share
            target[slot] = (target[0] + source[0]) * mean
        else:
            target[slot] += source[slot]
        disable_vectorization()


@jit_inline
def _get_typical_or_mean_square(state: FloatArray, column: int, dimension: int) -> float:
    """Return the typical squares of `column` per unit of weight, or else its mean square."""
    weight = load_cell(state, 0)[0]
    typical_squares = load_cell(state, column * dimension)[1]
    if typical_squares > 0:
        return typical_squares / weight
    mean = load_cell(state, column)[0]
    return load_cell(state, column * dimension + column)[0] / weight + mean * mean


def estimate_demeaning_noise(mean_squares: FloatArray, residual_squares: FloatArray) -> FloatArray:
    """Return the noise from subtracting each level's mean, rounded to Float64.

    `mean_squares` is weight * mean², and `residual_squares` is the sum of squares about the mean.
    The latter bounds the noise, because the mean of equal values is exact however large they are.
    """
    return np.minimum(EFFECT_ROUNDING * mean_squares, 4 * residual_squares)


def find_noise_dominated_groups(
    noise: FloatArray,
    residual_squares: FloatArray,
    values: FloatArray,
    row_levels: Sequence[CodeArray],
    weights: FloatArray | float,
    row_bounds: IntArray,
) -> BoolArray:
    """Return which groups lose the variation of `values` in the `noise` of several fixed effects.

    Noise that is large beside the `residual_squares` has two possible causes: the effects explain
    the column exactly, or their rounding has replaced its variation. Typical squares cannot tell
    these apart, because large effects may be typical. The variation within levels can.
    """
    is_noisy: BoolArray = noise > MAX_NOISE_SHARE * residual_squares
    if is_noisy.any():
        variation = _estimate_within_level_variation(values, row_levels, weights, row_bounds)
        is_noisy &= (variation > 0) & (noise > MAX_NOISE_SHARE * variation)
    return is_noisy


def _estimate_within_level_variation(
    values: FloatArray,
    row_levels: Sequence[CodeArray],
    weights: FloatArray | float,
    row_bounds: IntArray,
) -> FloatArray:
    """Return each group's approximate sum of squares within levels, minimized over the factors.

    Deviations are from one row of each level instead of from its mean, and singleton rows are
    skipped, so the magnitude of one level's values does not affect the result.
    """
    is_shared = np.logical_and.reduce([np.bincount(levels)[levels] > 1 for levels in row_levels])
    sums_by_factor = []
    for levels in row_levels:
        representatives = np.zeros(levels.max(initial=0) + 1)
        representatives[levels[is_shared]] = values[is_shared]
        squares = (values - representatives[levels]) ** 2
        is_variation = is_shared & (squares > 16 * EFFECT_ROUNDING * values**2)
        weighted_squares = np.where(is_variation, weights * squares, 0)
        sums_by_factor.append(sum_sorted_groups(weighted_squares, row_bounds))
    variation: FloatArray = np.min(sums_by_factor, axis=0)
    return variation
