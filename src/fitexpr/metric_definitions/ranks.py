"""Metrics of how well the prediction orders the rows. Tied values share their mean rank."""

from __future__ import annotations

import numpy as np

from fitexpr.grouping.sorting import compute_midranks_within_groups, split_groups
from fitexpr.metric_definitions.elementwise import Values, clip, divide_or_nan, sqrt
from fitexpr.metric_definitions.moments import Moments
from fitexpr.metric_definitions.registry import define_metric
from fitexpr.metric_definitions.terms import GroupedSample
from fitexpr.runtime.aliases import FloatArray, IntArray, OutFloatMatrix
from fitexpr.runtime.jit import jit_kernel
from fitexpr.runtime.threads import map_in_threads


@define_metric("corr(rank(y), rank(ŷ))", better="higher", bounds=(-1, 1))
def spearman(m: Moments) -> Values:
    """Compute Spearman's rank correlation.

    Weights act as repeats: a row's rank is the weight below it plus half the weight of its ties. It
    is undefined if the truth or the prediction is constant. It needs all rows at once, so
    subtotals, states and windows reject it.

    References:
        Spearman (1904). The proof and measurement of association between two things. The American
        Journal of Psychology 15(1).

    Examples:
        >>> round(fx.spearman([1, 2, 3, 4, 5], [10, 20, 30, 5000, 40]), 9)
        0.9
    """
    return clip(m.of_rows(_compute_rank_correlation, _get_truth, _get_pred), -1.0, 1.0)


@define_metric("cov(y, rank(ŷ)) / cov(y, rank(y))", better="higher", bounds=(-1, 1))
def gini(m: Moments) -> Values:
    """Compute the normalized Gini coefficient.

    It is 1 for a perfect order, 0 for a constant prediction, and undefined for a constant truth.
    For a binary truth it is 2 · AUC − 1. With exposure, pass rates and use the exposure as
    `weights`. It needs all rows at once, so subtotals, states and windows reject it.

    References:
        Schechtman and Yitzhaki (1987). A measure of association based on Gini's mean difference.
        Communications in Statistics: Theory and Methods 16(1).

    Examples:
        >>> fx.gini([0, 0, 1, 1], [1, 3, 2, 4])
        0.5
    """
    return clip(m.of_rows(_compute_normalized_gini, _get_truth, _get_pred), -1.0, 1.0)


def _get_truth(truth: Values) -> Values:
    return truth


def _get_pred(pred: Values) -> Values:
    return pred


def _compute_rank_correlation(sample: GroupedSample) -> FloatArray:
    truth_ranks, pred_ranks = _rank_sample(sample)
    truth_variance, pred_variance, covariance = _compute_variances_and_covariance(
        sample, truth_ranks, pred_ranks
    )
    slope = divide_or_nan(covariance, truth_variance)
    correlation: FloatArray = slope * divide_or_nan(sqrt(truth_variance), sqrt(pred_variance))
    return correlation


def _compute_normalized_gini(sample: GroupedSample) -> FloatArray:
    truth = sample.values[0]
    truth_ranks, pred_ranks = _rank_sample(sample)
    _, _, max_covariance = _compute_variances_and_covariance(sample, truth, truth_ranks)
    _, _, covariance = _compute_variances_and_covariance(sample, truth, pred_ranks)
    coefficient: FloatArray = divide_or_nan(covariance, max_covariance)
    return coefficient


def _rank_sample(sample: GroupedSample) -> list[FloatArray]:
    """Return the weighted ranks, within each group, of each array in `sample.values`."""
    return [
        compute_midranks_within_groups(values, sample.weights, sample.bounds)
        for values in sample.values
    ]


def _compute_variances_and_covariance(
    sample: GroupedSample, x: FloatArray, y: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return var(x), var(y) and cov(x, y) for each group, with the weights of `sample`."""
    results = np.zeros((len(sample.bounds) - 1, 3))

    def fill_groups(groups: slice) -> None:
        _fill_variances_and_covariance(
            results[groups], x, y, sample.weights, sample.bounds[groups.start :]
        )

    map_in_threads(fill_groups, split_groups(sample.bounds))
    x_variance, y_variance, covariance = results.T
    return x_variance, y_variance, covariance


@jit_kernel
def _fill_variances_and_covariance(
    results: OutFloatMatrix,
    x: FloatArray,
    y: FloatArray,
    weights: FloatArray | None,
    bounds: IntArray,
) -> None:
    """Write var(x), var(y) and cov(x, y) to each group's row of `results`, in two passes.

    The values are shifted by the group's first row, so a constant has a variance of exactly 0 and
    a large offset causes no cancellation. An empty group's row is left unchanged.
    """
    for group in range(len(results)):
        start = bounds[group]
        stop = bounds[group + 1]
        if start == stop:
            continue
        rows = range(np.uint64(start), np.uint64(stop))  # Unsigned indices skip wraparound checks.
        x_origin = x[start]
        y_origin = y[start]
        total_weight = x_total = y_total = 0.0
        for i in rows:
            w = 1.0 if weights is None else weights[i]
            total_weight += w
            x_total += w * (x[i] - x_origin)
            y_total += w * (y[i] - y_origin)
        x_mean = x_total / total_weight
        y_mean = y_total / total_weight
        x_variance = y_variance = covariance = 0.0
        for i in rows:
            w = (1.0 if weights is None else weights[i]) / total_weight
            dx = x[i] - x_origin - x_mean
            dy = y[i] - y_origin - y_mean
            x_variance += w * dx * dx
            y_variance += w * dy * dy
            covariance += w * dx * dy
        results[group, 0] = x_variance
        results[group, 1] = y_variance
        results[group, 2] = covariance
