"""Bootstrap-t critical values: how many standard errors a confidence limit lies from its estimate.

The basis is the studentized bootstrap of the units' influences (Efron and Tibshirani, 1993,
chapter 12). A small sample of heavy-tailed errors usually lacks the large ones, so it understates
both the error and its variance, and its own bootstrap cannot detect that. A small group's critical
values are therefore at least those of samples of its size from the standardized influences of all
groups.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fitexpr.core.validation import check_confidence_level, check_integer_at_least
from fitexpr.inference.influence import MIN_UNIT_COUNT, SamplingUnits
from fitexpr.runtime.aliases import FloatArray, FloatMatrix, IntArray, OutFloatMatrix, OutIntArray
from fitexpr.runtime.jit import jit_helper, jit_inline, jit_kernel
from fitexpr.runtime.lazy_loading import special
from fitexpr.runtime.threads import imap_in_threads_with_progress

MAX_RESAMPLES = 1_000_000
DRAWS_PER_TASK = 1 << 21
DRAW_BATCH_SIZE = 512

MAX_POOLED_UNIT_COUNT = 2048
"""A group with more units uses only its own distribution."""
POOLED_SAMPLE_SIZES = np.unique(
    np.geomspace(MIN_UNIT_COUNT, MAX_POOLED_UNIT_COUNT, 40).round().astype(np.int64)
)
"""The sample sizes at which the pooled scores are bootstrapped. A group uses the nearest."""
MAX_POOLED_SCORE = 100
"""In mean absolute deviations. It bounds the effect of one outlier on the other groups."""
MIN_DEVIATION_FRACTION = 0.1
"""A leave-one-out mean absolute deviation is at least this fraction of the group's."""
MIN_EXTREME_UNIT_WEIGHT = 0.16
"""Every interval allows for an unobserved extreme unit of at least this weight."""

LIMIT_SIGNS = np.array([[-1], [1]])
"""The direction of the lower and the upper limit, as a column that broadcasts over groups."""


@dataclass(frozen=True)
class BootstrapSettings:
    """The validated arguments `ci`, `resamples` and `seed`."""

    level: float
    resamples: int
    seed: int

    def __post_init__(self) -> None:
        check_confidence_level("ci", self.level)
        check_integer_at_least("seed", self.seed, minimum=0)
        check_integer_at_least("resamples", self.resamples, minimum=round(2 / (1 - self.level)) - 1)
        if self.resamples > MAX_RESAMPLES:
            raise ValueError(
                f"`resamples` must be at most {MAX_RESAMPLES:,}, got {self.resamples:,}"
            )


def compute_critical_values(
    units: SamplingUnits, influences: FloatMatrix, settings: BootstrapSettings
) -> list[FloatMatrix]:
    """Return, for each metric's row of `influences`, a 2 × groups matrix of critical values.

    Its rows are the distances of the lower and the upper limit, in standard errors.
    """
    counts = units.unit_counts
    quantiles = compute_bootstrap_t_quantiles(
        influences, units.unit_bounds[:-1], counts, counts, settings
    )
    return [
        _adjust_critical_values(
            units, influence, _convert_quantiles_to_critical_values(quantiles[:, i]), settings
        )
        for i, influence in enumerate(influences)
    ]


def _convert_quantiles_to_critical_values(quantiles: FloatMatrix) -> FloatMatrix:
    """Return critical values from t `quantiles`: the upper quantile sets the lower limit."""
    return np.array([quantiles[:, 1], -quantiles[:, 0]])


def _adjust_critical_values(
    units: SamplingUnits,
    influence: FloatArray,
    critical_values: FloatMatrix,
    settings: BootstrapSettings,
) -> FloatMatrix:
    """Return `critical_values` widened by the pooled bootstrap, and clipped to gamma intervals."""
    n = units.unit_counts
    scores = influence / units.broadcast_to_units(
        units.compute_standard_error(influence) / np.sqrt(n)
    )
    extremes = np.array([units.max_by_group(-scores), units.max_by_group(scores)])

    is_small = (n >= MIN_UNIT_COUNT) & (n <= MAX_POOLED_UNIT_COUNT)
    if is_small.any() and len(pooled_scores := _pool_standardized_scores(units, scores)):
        pooled_values, pooled_extremes = _estimate_critical_values_and_extremes(
            pooled_scores, n[is_small], settings
        )
        mean_deviations = (units.sum_by_group(abs(scores)) / n)[is_small]
        critical_values[:, is_small] = np.maximum(critical_values[:, is_small], pooled_values)
        extremes[:, is_small] = np.maximum(extremes[:, is_small], pooled_extremes * mean_deviations)

    probability = (1 + settings.level) / 2
    effective_t = special.stdtrit(units.compute_degrees_of_freedom(), probability)
    lower_bound = _compute_gamma_critical_values(
        units, scores, extremes, MIN_EXTREME_UNIT_WEIGHT, effective_t * np.sqrt((n + 1) / (n - 1))
    )
    # Tied `scores` give zero-variance resamples and infinite t quantiles, so cap at `upper_bound`.
    upper_bound = _compute_gamma_critical_values(
        units, scores, extremes, 1, special.stdtrit(n - 1, probability)
    )
    adjusted: FloatMatrix = np.maximum(np.minimum(critical_values, upper_bound), lower_bound)
    return adjusted


def _pool_standardized_scores(units: SamplingUnits, scores: FloatArray) -> FloatArray:
    """Return the sorted `scores` of all groups, in leave-one-out mean absolute deviations.

    A deviation that included the unit would understate a large score. A group's largest magnitude
    is probably a bound if it occurs twice, as with 0/1 errors, and then uses the full deviation.
    """
    n = units.broadcast_to_units(units.unit_counts)
    magnitudes, signs = abs(scores), np.sign(scores)
    totals = units.broadcast_to_units(units.sum_by_group(magnitudes))
    # Leaving a unit out moves the mean toward the units of the opposite sign.
    other_signs = units.broadcast_to_units(units.sum_by_group(signs)) - signs
    deviations = (totals - magnitudes + other_signs * scores / (n - 1)) / (n - 1)
    pooled = scores * n / (n - 1) / np.maximum(deviations, MIN_DEVIATION_FRACTION * totals / n)

    is_max = magnitudes >= (1 - 1e-6) * units.broadcast_to_units(units.max_by_group(magnitudes))
    has_tied_max = units.sum_by_group(is_max.astype(np.float64)) > 1
    is_bound = is_max & units.broadcast_to_units(has_tied_max)
    pooled = np.where(is_bound, scores * n / totals, pooled)
    return np.sort(pooled[np.isfinite(pooled)].clip(-MAX_POOLED_SCORE, MAX_POOLED_SCORE))


def _estimate_critical_values_and_extremes(
    pooled_scores: FloatArray, unit_counts: IntArray, settings: BootstrapSettings
) -> tuple[FloatMatrix, FloatMatrix]:
    """Return the critical values and expected extremes of samples of `unit_counts` scores."""
    midpoints = (POOLED_SAMPLE_SIZES[1:] + POOLED_SAMPLE_SIZES[:-1]) / 2
    nearest_sizes = POOLED_SAMPLE_SIZES[midpoints.searchsorted(unit_counts)]
    sample_sizes, size_indices = np.unique(nearest_sizes, return_inverse=True)
    # Many groups share each result, so it gets twice the resamples.
    settings = replace(settings, resamples=min(2 * settings.resamples, MAX_RESAMPLES))
    quantiles = compute_bootstrap_t_quantiles(
        (pooled_scores - pooled_scores.mean())[None],
        np.zeros(len(sample_sizes), np.int64),
        np.full(len(sample_sizes), len(pooled_scores), np.int64),
        sample_sizes,
        settings,
    )
    # The expected extreme of n draws is approximated by the mean of the most extreme 1/n.
    tail_counts = np.maximum(len(pooled_scores) // unit_counts, 1)
    extremes = [
        np.cumsum(descending)[tail_counts - 1] / tail_counts
        for descending in (-pooled_scores, pooled_scores[::-1])
    ]
    return _convert_quantiles_to_critical_values(quantiles[size_indices, 0]), np.array(extremes)


def _compute_gamma_critical_values(
    units: SamplingUnits,
    scores: FloatArray,
    extremes: FloatMatrix,
    extreme_weight: float,
    symmetric_values: FloatArray,
) -> FloatMatrix:
    """Return the critical values of a gamma approximation to a randomly weighted mean of `scores`.

    Each limit adds one unit at `extremes`, with `extreme_weight`. `symmetric_values` are the
    critical values at zero skewness. With a weight of 1 and 0/1 errors, the result is close to
    the Clopper-Pearson interval.
    """
    n = units.unit_counts
    total_weight = n + extreme_weight
    cubes = LIMIT_SIGNS * units.sum_by_group(scores * scores * scores)
    mean = extreme_weight * extremes / total_weight
    variance = (n - 1 + extreme_weight * extremes**2) / total_weight - mean**2
    raw_third_moment = (cubes + extreme_weight * extremes**3) / total_weight
    third_moment = raw_third_moment - 3 * mean * variance - mean**3
    skewness = 2 * third_moment / variance**1.5 * np.sqrt(total_weight + 1) / (total_weight + 2)
    # The Wilson-Hilferty transformation, expanded so that it is defined at zero skewness.
    z = symmetric_values - skewness / 6
    quantile = z * (1 + skewness * z / 6 + (skewness * z) ** 2 / 108)
    values: FloatMatrix = (mean + np.sqrt(variance / (total_weight + 1)) * quantile) * np.sqrt(n)
    return values


class _ResamplingTask(NamedTuple):
    """A range of samples and a range of resamples, for one kernel call."""

    samples: range
    resamples: range


def compute_bootstrap_t_quantiles(
    influences: FloatMatrix,
    starts: IntArray,
    population_sizes: IntArray,
    draw_counts: IntArray,
    settings: BootstrapSettings,
) -> FloatMatrix:
    """Return the lower and upper bootstrap t quantile, with the shape (samples, metrics, 2).

    `influences` has a row for each metric. A resample of sample `i` is `draw_counts[i]` draws from
    the `population_sizes[i]` columns that begin at `starts[i]`. It depends on neither the other
    samples nor the number of threads.
    """
    metric_count, sample_count = len(influences), len(starts)
    seed = int(np.random.SeedSequence(settings.seed).generate_state(1, np.uint64)[0]) >> 1
    rank = max(int((settings.resamples + 1) * (1 - settings.level) / 2 + 1e-9), 1)

    def select_quantiles(t_statistics: FloatMatrix) -> FloatMatrix:
        t_statistics.sort()
        return t_statistics[:, [rank - 1, -rank]]

    def run_task(task: _ResamplingTask) -> FloatMatrix:
        """Return the quantiles if `task` has all resamples, and otherwise its t statistics."""
        samples = slice(task.samples.start, task.samples.stop)
        t_statistics = np.zeros((len(task.samples) * metric_count, len(task.resamples)))
        _fill_bootstrap_t_statistics(
            t_statistics,
            influences,
            starts[samples],
            population_sizes[samples],
            draw_counts[samples],
            seed,
            task.resamples.start,
            np.empty(DRAW_BATCH_SIZE, np.int64),
            np.empty((metric_count + 8, 2)),  # padded against false sharing between threads
        )
        is_complete = len(task.resamples) == settings.resamples
        return select_quantiles(t_statistics) if is_complete else t_statistics

    tasks = _plan_resampling_tasks(draw_counts, metric_count, settings.resamples)
    results = imap_in_threads_with_progress(run_task, tasks, "resampling")
    quantiles = np.empty((sample_count * metric_count, 2))
    for (samples, resamples), result in zip(tasks, results, strict=True):
        rows = slice(samples.start * metric_count, samples.stop * metric_count)
        if len(resamples) == settings.resamples:
            quantiles[rows] = result
            continue
        if resamples.start == 0:
            all_statistics = np.empty((len(result), settings.resamples))
        all_statistics[:, resamples.start : resamples.stop] = result
        if resamples.stop == settings.resamples:
            quantiles[rows] = select_quantiles(all_statistics)
    return quantiles.reshape(sample_count, metric_count, 2)


def _plan_resampling_tasks(
    draw_counts: IntArray, metric_count: int, resample_count: int
) -> list[_ResamplingTask]:
    """Return tasks of about `DRAWS_PER_TASK` draws. A large sample is split by resample."""
    resample_costs = draw_counts + 8 * metric_count  # its draws, and the bytes of its statistics
    cumulative_costs = np.cumsum(resample_costs * resample_count)
    is_large = np.diff(cumulative_costs, prepend=0) > DRAWS_PER_TASK
    is_boundary = (np.diff(cumulative_costs // DRAWS_PER_TASK) > 0) | is_large[:-1]
    tasks = []
    for start, stop in pairwise([0, *np.flatnonzero(is_boundary) + 1, len(draw_counts)]):
        step = max(2 * DRAWS_PER_TASK // max(int(resample_costs[start:stop].sum()), 1), 1)
        tasks += [
            _ResamplingTask(range(start, stop), range(first, min(first + step, resample_count)))
            for first in range(0, resample_count, step)
        ]
    return tasks


@jit_inline
def _hash_splitmix64(counter: np.uint64) -> np.uint64:
    """Return 64 random bits for `counter`, so that any resample can be drawn independently."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _sum_drawn_influences_and_squares(
    influences: FloatMatrix, metric: int, draws: IntArray, draw_count: int
) -> tuple[float, float]:
    """Return the sum and the sum of squares of row `metric` at the first `draw_count` `draws`."""
    total = squares = 0.0
    for i in range(draw_count):
        value = influences[metric, np.uint64(draws[i])]
        total += value
        squares += value * value
    return total, squares


jit_helper(_sum_drawn_influences_and_squares, fastmath={"reassoc", "contract"}, forceinline=True)


@jit_kernel
def _fill_bootstrap_t_statistics(
    t_statistics: OutFloatMatrix,
    influences: FloatMatrix,
    starts: IntArray,
    population_sizes: IntArray,
    draw_counts: IntArray,
    seed: int,
    first_resample: int,
    draws: OutIntArray,
    sums: OutFloatMatrix,
) -> None:
    """Write the t statistics of the resamples from `first_resample` to `t_statistics`.

    Its row is `sample * metric_count + metric`, and its column the resample. Indices are drawn in
    batches into the scratch array `draws`, and all metrics share them. Each half of a 64-bit hash
    gives one index, by a multiplication and a shift instead of a modulo. The scratch matrix `sums`
    holds each metric's sum and sum of squares. The influences are centered, so the statistic is
    the sum over its standard error.
    """
    metric_count = len(influences)
    half_bits = np.uint64(32)
    for sample in range(len(starts)):
        n = draw_counts[sample]
        if n < MIN_UNIT_COUNT:
            continue
        offset, size = np.uint64(starts[sample]), np.uint64(population_sizes[sample])
        for resample in range(t_statistics.shape[1]):
            stream = _hash_splitmix64(np.uint64(seed) + np.uint64(first_resample + resample))
            for batch_start in range(0, n, DRAW_BATCH_SIZE):
                batch_size = min(DRAW_BATCH_SIZE, n - batch_start)
                for i in range((batch_size + 1) // 2):
                    bits = _hash_splitmix64(stream + np.uint64(batch_start + i))
                    high_bits, low_bits = bits >> half_bits, bits << half_bits >> half_bits
                    draws[2 * i] = offset + (high_bits * size >> half_bits)
                    draws[2 * i + 1] = offset + (low_bits * size >> half_bits)
                for metric in range(metric_count):
                    total, squares = _sum_drawn_influences_and_squares(
                        influences, metric, draws, batch_size
                    )
                    sums[metric, 0] = total + (sums[metric, 0] if batch_start else 0.0)
                    sums[metric, 1] = squares + (sums[metric, 1] if batch_start else 0.0)
            for metric in range(metric_count):
                total, squares = sums[metric, 0], sums[metric, 1]
                variance = max(squares - total**2 / n, 0.0) * n / (n - 1)
                t = total / np.sqrt(variance) if total else 0.0
                t_statistics[sample * metric_count + metric, resample] = t
