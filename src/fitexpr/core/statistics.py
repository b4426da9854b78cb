"""Distribution functions and HAC lag windows, shared by regression and inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fitexpr.runtime.aliases import BoolArray, FloatArray, IntArray
from fitexpr.runtime.lazy_loading import special
from fitexpr.runtime.threads import map_blocks_in_threads

MIN_WINDOW_COUNT = 2
_UFUNC_BLOCK_ROWS = 4096


def apply_ufunc_parallel(ufunc: Callable[..., Any], *arguments: FloatArray) -> FloatArray:
    """Return `ufunc(*arguments)`, computed on all threads.

    With many groups, a tail probability from `scipy.special` can cost more than the aggregation.
    """
    result = np.empty(len(arguments[0]))

    def apply_to_block(start: int, stop: int) -> None:
        ufunc(*(argument[start:stop] for argument in arguments), out=result[start:stop])

    map_blocks_in_threads(apply_to_block, len(result), _UFUNC_BLOCK_ROWS)
    return result


def compute_t_critical_values(degrees_of_freedom: FloatArray, level: float) -> FloatArray:
    """Return the two-sided critical values of Student's t at the confidence `level`."""
    distinct_degrees, inverse = np.unique(degrees_of_freedom, return_inverse=True)
    probabilities = np.full(len(distinct_degrees), (1 + level) / 2)
    return apply_ufunc_parallel(special.stdtrit, distinct_degrees, probabilities)[inverse]


def compute_bartlett_bandwidth(time_counts: IntArray | FloatArray, lags: int | None) -> FloatArray:
    """Return the width of the Bartlett window, `lags + 1`. `lags` defaults to ⌈time_counts^⅓⌉."""
    if lags is not None:
        return np.full(len(time_counts), lags + 1.0)
    bandwidth: FloatArray = np.ceil(time_counts ** (1 / 3)) + 1
    return bandwidth


def has_too_few_times_for_hac(time_counts: IntArray | FloatArray, lags: int | None) -> BoolArray:
    """Flag the groups whose distinct times do not span `MIN_WINDOW_COUNT` Bartlett windows.

    Residuals sum to zero, so the variance estimate tends to zero as the window covers the series.
    """
    return time_counts < MIN_WINDOW_COUNT * compute_bartlett_bandwidth(time_counts, lags)
