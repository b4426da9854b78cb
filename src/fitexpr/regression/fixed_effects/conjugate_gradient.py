"""Solve for the fixed effects of one column, in each group, by conjugate gradients.

The equations are the normal equations of the dummies of all levels, with the level weights as a
Jacobi preconditioner. The matrix is never formed, so memory is linear in rows plus levels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fitexpr.grouping.groups import sum_sorted_groups
from fitexpr.regression.precision import (
    EFFECT_ROUNDING,
    estimate_demeaning_noise,
    find_noise_dominated_groups,
)
from fitexpr.runtime.aliases import (
    BoolArray,
    CodeArray,
    FloatArray,
    FloatMatrix,
    IntArray,
    OutFloatArray,
    OutFloatMatrix,
)
from fitexpr.runtime.intrinsics import disable_vectorization
from fitexpr.runtime.jit import jit_inline, jit_kernel

MAX_ITERATIONS = 10_000
MAX_RESTARTS = 6

MAX_ROW_VISITS_PER_CALL = 50_000_000
"""The kernel returns after about this many row visits, so that Ctrl-C can interrupt the solver."""

TOLERANCE = 1e-22
"""At convergence, the level means explain at most this share of the residual sum of squares."""

LARGE_EFFECT_RATIO = 1e6
"""Effects whose squares exceed the residuals' by this factor are subtracted before iterating."""

# The rows of `vectors`, which has a column per level. PRODUCT is the matrix times DIRECTION.
EFFECT, GRADIENT, DIRECTION, PRODUCT = range(4)
# The rows of `norms`, which has a column per group. GRADIENT_NORM is the sum of squares that the
# level means of the residuals explain, and the iterations stop when it reaches TARGET_NORM.
GRADIENT_NORM, TARGET_NORM, RESIDUAL_SQUARES, EFFECT_SQUARES = range(4)


class EffectEquations(NamedTuple):
    """The dummy matrix of the absorbed factors, with rows and levels sorted by group.

    Attributes:
        row_levels: For each factor, each row's index among the levels of all factors.
        weights: Each row's weight, or None.
        row_bounds: Group `g` has the rows `row_bounds[g]:row_bounds[g + 1]`.
        level_bounds: Group `g` has the levels `level_bounds[g]:level_bounds[g + 1]`.
        inverse_level_weights: The reciprocal of each level's total weight.
        largest_factor: The index of the factor with the most levels.
    """

    row_levels: tuple[CodeArray, ...]
    weights: FloatArray | None
    row_bounds: IntArray
    level_bounds: IntArray
    inverse_level_weights: FloatArray
    largest_factor: int

    @property
    def weights_or_one(self) -> FloatArray | float:
        """Each row's weight, or the scalar 1 if there are no weights."""
        return 1.0 if self.weights is None else self.weights


class EffectSolution(NamedTuple):
    """The fixed effects of one column.

    Attributes:
        effects: Each level's effect.
        noise: The error that the effects leave in each group's sum of squares.
        has_converged: Whether each group reached the tolerance.
        is_noise_dominated: Whether each group's noise hides the column's variation within levels.
    """

    effects: FloatArray
    noise: FloatArray
    has_converged: BoolArray
    is_noise_dominated: BoolArray


class _ConjugateGradient:
    """The state of the iterations, in the matrices `vectors` and `norms`."""

    def __init__(self, equations: EffectEquations) -> None:
        self.vectors = np.zeros((4, len(equations.inverse_level_weights)))
        self.norms = np.zeros((4, len(equations.row_bounds) - 1))
        self._row_levels = equations.row_levels
        self._kernel_arguments = (
            equations.weights,
            equations.row_bounds,
            equations.level_bounds,
            equations.inverse_level_weights,
        )

    def restart(self, values: FloatArray) -> None:
        """Recompute the gradient, direction and norms from the residuals of `values`."""
        _fill_gradient_direction_and_norms(
            self.vectors, self.norms, values, self._row_levels, *self._kernel_arguments
        )

    def add_mean_residuals_to_effects(self, values: FloatArray, levels: CodeArray) -> None:
        """Add to one factor's effects the mean residual of `values` in each of its `levels`."""
        _fill_gradient_direction_and_norms(
            self.vectors, self.norms, values, (levels,), *self._kernel_arguments
        )
        self.vectors[EFFECT] += self.vectors[DIRECTION]

    def iterate_to_tolerance(self, values: FloatArray) -> BoolArray:
        """Iterate on `values`, and return whether each group has converged.

        Restarting from the true residuals removes the rounding error that the iterations gather.
        """
        vectors, norms = self.vectors, self.norms
        iterations_per_call = max(min(MAX_ROW_VISITS_PER_CALL // max(len(values), 1), 100), 1)
        iteration_count = restart_count = 0
        while True:
            target = TOLERANCE * norms[RESIDUAL_SQUARES] + EFFECT_ROUNDING * norms[EFFECT_SQUARES]
            is_active: BoolArray = norms[GRADIENT_NORM] > target
            is_exhausted = restart_count == MAX_RESTARTS or iteration_count >= MAX_ITERATIONS
            if is_exhausted or not is_active.any():
                return ~is_active
            # The updated gradient drifts from the true one, so aim below the target.
            norms[TARGET_NORM] = np.where(is_active, target / 100, np.inf)
            while (
                iteration_count < MAX_ITERATIONS
                and (norms[GRADIENT_NORM] > norms[TARGET_NORM]).any()
            ):
                _run_iterations(
                    vectors, norms, iterations_per_call, self._row_levels, *self._kernel_arguments
                )
                iteration_count += iterations_per_call
            self.restart(values)
            restart_count += 1


def solve_effects(equations: EffectEquations, values: FloatArray) -> EffectSolution:
    """Return the least-squares effects of the column `values`.

    The starting point is the level means of the largest factor, which is exact for one factor.
    """
    iteration = _ConjugateGradient(equations)
    vectors, norms = iteration.vectors, iteration.norms
    largest_levels = equations.row_levels[equations.largest_factor]
    iteration.add_mean_residuals_to_effects(values, largest_levels)
    iteration.restart(values)

    shifted_values = values
    offsets = np.zeros(vectors.shape[1])
    offset_squares = np.zeros(norms.shape[1])
    if (norms[EFFECT_SQUARES] > LARGE_EFFECT_RATIO * norms[RESIDUAL_SQUARES]).any():
        # The rounding error of such effects would stop the iterations early.
        offset_squares = norms[EFFECT_SQUARES].copy()
        iteration.add_mean_residuals_to_effects(
            values, largest_levels
        )  # makes the mean of equal values exact
        offsets = vectors[EFFECT].copy()
        vectors[EFFECT] = 0
        shifted_values = values - offsets[largest_levels]
        iteration.restart(shifted_values)
    has_converged = iteration.iterate_to_tolerance(shifted_values)
    effects = vectors[EFFECT] + offsets

    noise = 16 * EFFECT_ROUNDING * norms[EFFECT_SQUARES]
    if len(equations.row_levels) == 1:
        if offset_squares.any():
            noise += _estimate_level_mean_noise(equations, values, effects)
        return EffectSolution(effects, noise, has_converged, np.zeros_like(has_converged))
    # Where few rows link the levels, the error can be far larger than the gradient norm shows.
    noise = (
        1e6 * noise + 1e7 * TOLERANCE * norms[RESIDUAL_SQUARES] + EFFECT_ROUNDING * offset_squares
    )
    is_noise_dominated = find_noise_dominated_groups(
        noise,
        norms[RESIDUAL_SQUARES],
        values,
        equations.row_levels,
        equations.weights_or_one,
        equations.row_bounds,
    )
    return EffectSolution(effects, noise, has_converged, is_noise_dominated)


def _estimate_level_mean_noise(
    equations: EffectEquations, values: FloatArray, level_means: FloatArray
) -> FloatArray:
    """Return each group's noise from subtracting the only factor's `level_means` from `values`."""
    (levels,) = equations.row_levels
    squares = equations.weights_or_one * (values - level_means[levels]) ** 2
    residual_squares = np.bincount(levels, squares, len(level_means)).astype(np.float64)
    mean_squares = level_means**2 / equations.inverse_level_weights
    level_noise = estimate_demeaning_noise(mean_squares, residual_squares)
    return sum_sorted_groups(level_noise, equations.level_bounds)


def refine_truth_effects(
    equations: EffectEquations,
    read_column: Callable[[int], FloatArray],
    column_solutions: Sequence[EffectSolution],
    slopes: FloatMatrix,
) -> EffectSolution:
    """Return the truth's effects after one step of iterative refinement.

    In a nearly perfect fit, the error of the iterations can exceed the residuals. Adding the
    effects of the residuals makes that error relative to them instead of to the truth.
    `column_solutions[i]` belongs to `read_column(i + 1)`, and the last one is the truth's. A group
    with NaN `slopes` is unchanged.
    """
    truth = column_solutions[-1]
    row_bounds = equations.row_bounds
    row_counts = np.diff(row_bounds)
    is_selected = np.isfinite(slopes).all(axis=1)
    multipliers = np.column_stack([-slopes, np.ones(len(slopes))])
    residuals = np.zeros(row_bounds[-1])
    magnitudes = np.zeros(row_bounds[-1])
    with np.errstate(all="ignore"):
        for index, solution in enumerate(column_solutions):
            values = read_column(index + 1)
            multiplier = multipliers[:, index].repeat(row_counts)
            row_effects = [solution.effects[levels] for levels in equations.row_levels]
            residuals += multiplier * (values - sum(row_effects))
            magnitudes += abs(multiplier) * (abs(values) + sum(map(abs, row_effects)))
        correction = solve_effects(
            equations, np.where(is_selected.repeat(row_counts), residuals, 0)
        )
        rounding_squares = equations.weights_or_one * (sys.float_info.epsilon * magnitudes) ** 2
        noise = correction.noise + sum_sorted_groups(rounding_squares, row_bounds)
    is_reliable = correction.has_converged & ~correction.is_noise_dominated
    is_improved = is_selected & is_reliable & (noise < truth.noise)
    is_level_improved = is_improved.repeat(np.diff(equations.level_bounds))
    return truth._replace(
        effects=truth.effects + np.where(is_level_improved, correction.effects, 0),
        noise=np.where(is_improved, noise, truth.noise),
    )


@jit_kernel
def _fill_gradient_direction_and_norms(
    vectors: OutFloatMatrix,
    norms: OutFloatMatrix,
    values: FloatArray,
    row_levels: tuple[CodeArray, ...],
    weights: FloatArray | None,
    row_bounds: IntArray,
    level_bounds: IntArray,
    inverse_level_weights: FloatArray,
) -> None:
    """Sum the residuals of `values` by level into GRADIENT, and set DIRECTION to their means.

    It also fills all `norms` except TARGET_NORM.
    """
    effect, gradient, direction = vectors[EFFECT], vectors[GRADIENT], vectors[DIRECTION]
    for level in range(len(gradient)):
        gradient[level] = 0.0
    for g in range(len(row_bounds) - 1):
        residual_squares = effect_squares = gradient_norm = 0.0
        for signed_row in range(row_bounds[g], row_bounds[g + 1]):
            row = np.uint64(signed_row)
            weight = 1.0 if weights is None else weights[row]
            residual = values[row]
            effect_magnitude = 0.0
            for levels in row_levels:
                residual -= effect[np.uint32(levels[row])]
                effect_magnitude += abs(effect[np.uint32(levels[row])])
            for levels in row_levels:
                gradient[np.uint32(levels[row])] += weight * residual
            residual_squares += weight * residual * residual
            effect_squares += weight * effect_magnitude * effect_magnitude
        for level in range(level_bounds[g], level_bounds[g + 1]):
            direction[level] = gradient[level] * inverse_level_weights[level]
            gradient_norm += gradient[level] * direction[level]
            disable_vectorization()
        norms[GRADIENT_NORM, g] = gradient_norm
        norms[RESIDUAL_SQUARES, g] = residual_squares
        norms[EFFECT_SQUARES, g] = effect_squares


@jit_kernel
def _run_iterations(
    vectors: OutFloatMatrix,
    norms: OutFloatMatrix,
    max_iterations: int,
    row_levels: tuple[CodeArray, ...],
    weights: FloatArray | None,
    row_bounds: IntArray,
    level_bounds: IntArray,
    inverse_level_weights: FloatArray,
) -> None:
    """Take up to `max_iterations` conjugate gradient steps in each group above its TARGET_NORM."""
    effect, gradient = vectors[EFFECT], vectors[GRADIENT]
    direction, product = vectors[DIRECTION], vectors[PRODUCT]
    for g in range(len(row_bounds) - 1):
        level_start, level_stop = level_bounds[g], level_bounds[g + 1]
        for _ in range(max_iterations):
            gradient_norm = norms[GRADIENT_NORM, g]
            if not gradient_norm > norms[TARGET_NORM, g]:
                break
            for level in range(level_start, level_stop):
                product[level] = 0.0
            curvature = _add_normal_matrix_vector_product(
                product, direction, row_levels, weights, row_bounds[g], row_bounds[g + 1]
            )
            step = gradient_norm / curvature
            if not step < np.inf:  # the direction is rounding error in the null space
                norms[TARGET_NORM, g] = np.inf
                break
            new_norm = 0.0
            for level in range(level_start, level_stop):
                effect[level] += step * direction[level]
                gradient[level] -= step * product[level]
                new_norm += gradient[level] * (gradient[level] * inverse_level_weights[level])
                disable_vectorization()
            for level in range(level_start, level_stop):
                direction[level] *= new_norm / gradient_norm
                direction[level] += gradient[level] * inverse_level_weights[level]
                disable_vectorization()
            norms[GRADIENT_NORM, g] = new_norm


@jit_inline
def _add_normal_matrix_vector_product(
    product: OutFloatArray,
    vector: FloatArray,
    row_levels: tuple[CodeArray, ...],
    weights: FloatArray | None,
    start: int,
    stop: int,
) -> float:
    """Add D'WD·`vector` to `product`, for the dummies D of the rows `start:stop`.

    Return the quadratic form `vector`'·D'WD·`vector`.
    """
    quadratic_form = 0.0
    for signed_row in range(start, stop):
        row = np.uint64(signed_row)
        total = 0.0
        for levels in row_levels:
            total += vector[np.uint32(levels[row])]
        weighted_total = total if weights is None else total * weights[row]
        for levels in row_levels:
            product[np.uint32(levels[row])] += weighted_total
        quadratic_form += weighted_total * total
    return quadratic_form
