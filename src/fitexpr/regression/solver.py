"""Solve Gram states by the sweep operator (Goodnight 1979), in double-double arithmetic.

Columns are swept in order, and a column that is collinear with the earlier ones is dropped.
`CollinearRelations` then determines which new rows such a fit can still predict.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nan

import numpy as np

from fitexpr.regression import gram
from fitexpr.regression.double_double import (
    ONE,
    ZERO,
    add_scaled_cells,
    divide,
    load_cell,
    multiply,
    negate,
    store_cell,
    subtract,
)
from fitexpr.regression.precision import has_lost_precision
from fitexpr.runtime.aliases import (
    BoolArray,
    FloatArray,
    FloatMatrix,
    IntArray,
    OutFloatArray,
    OutFloatMatrix,
)
from fitexpr.runtime.intrinsics import disable_vectorization
from fitexpr.runtime.jit import jit_helper, jit_kernel
from fitexpr.runtime.threads import map_blocks_in_threads

# The slots of a solution. LOST_PRECISION is 1 if `has_lost_precision` holds for any column.
# AMPLIFICATION is the factor by which a relative error in the state can grow.
COUNT, MISSING, LOST_PRECISION, LOG_WEIGHTS, RANK, SST, SSR, SSE, AMPLIFICATION = range(9)
FIRST_TERM = 9
"""From this slot on, the intercept and then each predictor have three slots: the high and low parts
of the coefficient, and the diagonal entry of (X'WX)⁻¹."""

# A column is collinear if its residual sum of squares on the earlier columns is below the sum of
# INPUT_ROUNDING times the uncentered squares and RANK_TOLERANCE times the centered ones. Both scale
# with a column's unit, and the first with its offset, so the rank depends on neither.
INPUT_ROUNDING = (2 * sys.float_info.epsilon) ** 2
RANK_TOLERANCE = 1e-26

EXACT_FIT_TOLERANCE = 1e-29
"""An SSE below this share of the sum of squares is the solver's rounding error, and becomes 0."""

RESOLUTION = 1e-24
"""A residual sum of squares below this share of the total has lost most of its 32 digits."""

CHUNK_SLOTS = 1 << 20
"""The approximate number of floats that one task of the thread pool processes."""

# The tolerance of a collinear relation has three parts: the rounding of the values, that of the
# slopes, which keep fewer digits at a large offset, and a multiple of the root mean square noise,
# since one row may have far more than its share.
VALUE_ROUNDING = 16 * sys.float_info.epsilon
SLOPE_ROUNDING = 1e-7
NOISE_MULTIPLIER = 100


def get_solution_width(dimension: int) -> int:
    """Return the number of slots in the solution of a Gram matrix with `dimension` columns."""
    return FIRST_TERM + 3 * (dimension - 1)


def get_coefficients(solutions: FloatMatrix) -> FloatMatrix:
    """Return the coefficients of `solutions` in Float64, with the intercept first."""
    return solutions[:, FIRST_TERM::3]


def get_unscaled_variances(solutions: FloatMatrix) -> FloatMatrix:
    """Return the diagonal of each (X'WX)⁻¹, with the intercept first. Dropped columns have NaN."""
    return solutions[:, FIRST_TERM + 2 :: 3]


@dataclass(frozen=True)
class GramSolver:
    """Allocates, merges and solves the states of one model. Every matrix has a row per group."""

    predictor_count: int
    has_intercept: bool

    @property
    def dimension(self) -> int:
        """The number of columns of a Gram matrix: the constant, the predictors and the truth."""
        return self.predictor_count + 2

    def allocate_states(self, group_count: int) -> FloatMatrix:
        """Return `group_count` empty states."""
        state_width = gram.get_state_width(self.dimension)
        gram.check_memory(group_count * state_width, group_count, self.predictor_count)
        return np.zeros((group_count, state_width))

    def get_gram_matrices(self, states: FloatMatrix) -> FloatMatrix:
        """Return the high parts of the cells of `states`, indexed by (group, row, column)."""
        return states[:, : 2 * self.dimension**2 : 2].reshape(-1, self.dimension, self.dimension)

    def extract_submodel_solver_and_states(
        self, states: FloatMatrix, column_indices: Sequence[int]
    ) -> tuple[GramSolver, FloatMatrix]:
        """Return the solver and states of the submodel with the predictors at `column_indices`.

        The first predictor has the index 1.
        """
        columns = np.array([0, *column_indices, self.dimension - 1])
        high_slots = gram.get_cell_slot(columns[:, None], columns, self.dimension).ravel()
        slots = np.append(np.column_stack([high_slots, high_slots + 1]), gram.TOTAL_SLOTS)
        return GramSolver(len(column_indices), self.has_intercept), states.take(slots, axis=1)

    def merge_states(
        self, states: FloatMatrix, group_indices: IntArray, group_count: int
    ) -> FloatMatrix:
        """Return `group_count` new states, with `states[i]` merged into row `group_indices[i]`."""
        merged = self.allocate_states(group_count)
        scratch = np.empty(2 * self.dimension)
        gram.merge_states_into(merged, group_indices, states, self.dimension, scratch)
        return merged

    def solve(self, states: FloatMatrix, swept_states: FloatMatrix | None = None) -> FloatMatrix:
        """Return the solution of each of `states`, and fill `swept_states` if it is provided."""
        solutions = np.empty((len(states), get_solution_width(self.dimension)))

        def solve_block(start: int, stop: int) -> None:
            is_selected = np.ones(stop - start, np.bool_)
            swept_block = None if swept_states is None else swept_states[start:stop]
            self.solve_into(solutions[start:stop], states[start:stop], is_selected, swept_block)

        map_blocks_in_threads(solve_block, len(states), max(CHUNK_SLOTS // states.shape[1], 1))
        return solutions

    def solve_into(
        self,
        solutions: FloatMatrix,
        states: FloatMatrix,
        is_selected: BoolArray,
        swept_states: FloatMatrix | None = None,
    ) -> None:
        """Write the solutions of the selected `states` into `solutions`, on the calling thread."""
        if swept_states is None:
            swept_states = np.empty((1, states.shape[1]))
        scratch = np.empty((3, 2 * self.dimension))
        _solve_states(
            solutions,
            states,
            is_selected,
            swept_states,
            self.dimension,
            self.has_intercept,
            scratch,
        )


@jit_kernel
def _solve_states(
    solutions: OutFloatMatrix,
    states: FloatMatrix,
    is_selected: BoolArray,
    swept_states: OutFloatMatrix,
    dimension: int,
    has_intercept: bool,
    scratch: OutFloatMatrix,
) -> None:
    """Sweep a copy of each selected state in `swept_states`, and fill its row of `solutions`.

    `swept_states` has a row per state, or one row that all of them reuse. Before column k is swept,
    its diagonal cell is its residual sum of squares on the earlier columns, and the cells above are
    its slopes on them. The slopes propagate each column's error into the tolerance for column k.
    """
    sums_of_squares, noises, pivot_column = scratch[0], scratch[1], scratch[2]
    truth = dimension - 1
    for g in range(len(states)):
        if not is_selected[g]:
            continue
        state, solution = states[g], solutions[g]
        swept = swept_states[min(g, len(swept_states) - 1)]
        _initialize_sweep(swept, sums_of_squares, noises, state, dimension, has_intercept)

        has_rows = state[0] > 0
        sst = sse = load_cell(swept, truth * dimension + truth)
        rank = int(has_intercept)
        amplification = 1.0
        is_finite = has_rows
        is_precision_lost = False
        # A centered state has its intercept swept already, so column 0 can only be dropped.
        for k in range(int(has_intercept), dimension):
            is_independent = False
            if k > 0:
                residual_squares = load_cell(swept, k * dimension + k)[0]
                total_squares, noise = sums_of_squares[k], noises[k]
                for i in range(1, k):
                    slope = load_cell(swept, i * dimension + k)[0]
                    total_squares += slope * sums_of_squares[i] * slope
                    noise += slope * noises[i] * slope
                    disable_vectorization()
                if k == truth:  # residuals as small as the rounding of the inputs are still real
                    noise = EXACT_FIT_TOLERANCE * total_squares + state[2 * k * dimension]
                is_finite = is_finite and total_squares < inf
                is_independent = residual_squares > noise
                tolerance = noise + RESOLUTION * total_squares
                if residual_squares <= tolerance and sums_of_squares[k] > 0:
                    is_precision_lost |= has_lost_precision(
                        state, swept, sums_of_squares, dimension, k, tolerance
                    )
                if total_squares > 0:
                    amplification = max(amplification, total_squares / abs(residual_squares))
                if k == truth:
                    sse = ZERO if residual_squares <= noise else load_cell(swept, k * dimension + k)
                    break
            _sweep_column(swept, dimension, k, pivot_column, is_independent)
            rank += is_independent

        solution[COUNT] = state[gram.COUNT]
        solution[MISSING] = state[gram.MISSING]
        solution[LOG_WEIGHTS] = state[gram.LOG_WEIGHTS]
        solution[LOST_PRECISION] = is_precision_lost and is_finite
        solution[AMPLIFICATION] = amplification
        solution[RANK] = rank if is_finite else nan
        solution[SST] = sst[0] if has_rows else nan
        solution[SSE] = sse[0] if is_finite else nan
        solution[SSR] = max(subtract(sst, sse)[0], 0.0) if is_finite else nan
        for i in range(truth):
            high, low = load_cell(swept, i * dimension + truth)
            variance = -load_cell(swept, i * dimension + i)[0]
            slot = FIRST_TERM + 3 * i
            solution[slot] = high if is_finite else nan
            solution[slot + 1] = low
            solution[slot + 2] = variance if is_finite and variance > 0 else nan
            disable_vectorization()


@jit_helper
def _initialize_sweep(
    swept: OutFloatArray,
    sums_of_squares: OutFloatArray,
    noises: OutFloatArray,
    state: FloatArray,
    dimension: int,
    has_intercept: bool,
) -> None:
    """Copy `state` into `swept`, and fill each column's `sums_of_squares` and `noises`.

    Without an intercept, the products become uncentered.
    """
    weight = load_cell(state, 0)
    for slot in range(len(state)):
        swept[slot] = state[slot]
    for i in range(1, dimension):
        mean = load_cell(state, i)
        uncentered_squares = load_cell(state, i * dimension + i)[0] + weight[0] * mean[0] * mean[0]
        if not has_intercept:
            column_sum = multiply(weight, mean)
            add_scaled_cells(swept, i * dimension + 1, column_sum, state, 1, dimension - 1)
        sums_of_squares[i] = load_cell(swept, i * dimension + i)[0]
        noises[i] = (
            INPUT_ROUNDING * uncentered_squares
            + RANK_TOLERANCE * sums_of_squares[i]
            + state[2 * i * dimension]
        )
    store_cell(swept, 0, negate(divide(ONE, weight)))


@jit_helper
def _sweep_column(
    swept: OutFloatArray,
    dimension: int,
    pivot: int,
    pivot_column: OutFloatArray,
    is_independent: bool,
) -> None:
    """Regress every column of `swept` on column `pivot`, or drop it unless `is_independent`.

    Only the upper triangle is updated. Where both indices are swept, it holds −(X'WX)⁻¹. A dropped
    column becomes 0, and its slopes on the earlier columns move below the diagonal, where no later
    sweep changes them. `pivot_column` is scratch space for `dimension` cells.
    """
    for j in range(dimension):
        store_cell(pivot_column, j, load_cell(swept, min(j, pivot) * dimension + max(j, pivot)))
        disable_vectorization()
    if is_independent:
        inverse = divide(ONE, load_cell(pivot_column, pivot))
        for i in range(dimension):
            slope = multiply(inverse, load_cell(pivot_column, i))
            add_scaled_cells(
                swept, i * dimension + i, negate(slope), pivot_column, i, dimension - i
            )
    else:
        inverse = ZERO
        for j in range(pivot):
            store_cell(swept, pivot * dimension + j, load_cell(pivot_column, j))
            disable_vectorization()
    for i in range(dimension):
        slope = multiply(inverse, load_cell(pivot_column, i)) if i != pivot else negate(inverse)
        store_cell(swept, min(i, pivot) * dimension + max(i, pivot), slope)
        disable_vectorization()


@dataclass(frozen=True)
class CollinearRelations:
    """One relation Σ slope · (x − center) = 0 among the predictors for each dropped column.

    A relation holds in every fitted row of its group. A new row that satisfies it has the same
    prediction whichever column is dropped. The prediction of any other row is not estimable.

    Attributes:
        bounds: Group `g` has the relations `bounds[g]:bounds[g + 1]`.
        dropped_predictors: The index of each relation's dropped predictor.
        slopes: The slopes, with a row per relation and a column per predictor.
        centers: The centers, in the shape of `slopes`.
        tolerances: The largest deviation from 0 that rounding can cause in each relation.
        is_involved: Whether each relation includes the intercept (column 0) and each predictor.
    """

    bounds: IntArray
    dropped_predictors: IntArray
    slopes: FloatMatrix
    centers: FloatMatrix
    tolerances: FloatArray
    is_involved: BoolArray

    def mask_inestimable_predictions(
        self, predictions: FloatArray, group_indices: IntArray, predictors: FloatMatrix
    ) -> None:
        """Set `predictions` to NaN where `predictors` violate a relation of the row's group."""
        if len(self.tolerances):
            relations = self.bounds, self.slopes, self.centers, self.tolerances
            _mask_inestimable_predictions(predictions, group_indices, predictors, *relations)

    def find_columns_in_selected_relations(self, is_selected: BoolArray) -> BoolArray:
        """Return whether a selected relation of each group includes each coefficient's column."""
        is_counted = self.is_involved & is_selected[:, None]
        cumulative_counts = np.cumsum(np.insert(is_counted, 0, False, axis=0), axis=0)
        is_involved: BoolArray = np.diff(cumulative_counts[self.bounds], axis=0) > 0
        return is_involved


def find_collinear_relations(
    states: FloatMatrix, group_indices: IntArray, group_count: int, gram_solver: GramSolver
) -> CollinearRelations:
    """Return the relations of `group_count` groups, from the `states` at `group_indices`."""
    swept_states = gram_solver.allocate_states(len(states))
    solutions = gram_solver.solve(states, swept_states)
    state_indices, dropped = np.nonzero(np.isnan(get_unscaled_variances(solutions)[:, 1:]))

    swept_predictors = gram_solver.get_gram_matrices(swept_states)[:, 1:-1, 1:-1]
    slopes = np.tril(swept_predictors, -1)[state_indices, dropped]
    slopes[np.arange(len(slopes)), dropped] = -1

    matrices = gram_solver.get_gram_matrices(states)
    weights = matrices[:, :1, 0]
    means = matrices[state_indices, 0, 1:-1]
    centered_squares = np.diagonal(matrices, axis1=1, axis2=2)[:, 1:-1]
    deviations = np.sqrt(abs(centered_squares) / weights)[state_indices]
    noises = NOISE_MULTIPLIER * np.sqrt(matrices[:, 1:-1, 0] / weights)[state_indices]
    errors = VALUE_ROUNDING * abs(means) + SLOPE_ROUNDING * deviations + noises
    tolerances = (abs(slopes) * errors).sum(axis=1)

    centers = means if gram_solver.has_intercept else np.zeros_like(means)
    contributions = np.column_stack(
        [(slopes * centers).sum(axis=1), slopes * (deviations + abs(means - centers))]
    )
    is_involved = abs(contributions) > tolerances[:, None]
    relation_counts = np.bincount(group_indices[state_indices], minlength=group_count)
    bounds = np.append(0, relation_counts.cumsum())
    return CollinearRelations(bounds, dropped, slopes, centers, tolerances, is_involved)


@jit_kernel
def _mask_inestimable_predictions(
    predictions: OutFloatArray,
    group_indices: IntArray,
    predictors: FloatMatrix,
    bounds: IntArray,
    slopes: FloatMatrix,
    centers: FloatMatrix,
    tolerances: FloatArray,
) -> None:
    """Evaluate the relations of each row's group, and write NaN where one exceeds its tolerance."""
    for row in range(len(group_indices)):
        g = group_indices[row]
        if g < 0:
            continue
        for relation in range(bounds[g], bounds[g + 1]):
            total = absolute_total = 0.0
            for j in range(len(predictors)):
                contribution = slopes[relation, j] * (predictors[j, row] - centers[relation, j])
                total += contribution
                absolute_total += abs(contribution)
            if abs(total) > tolerances[relation] + SLOPE_ROUNDING * absolute_total:
                predictions[row] = np.nan
