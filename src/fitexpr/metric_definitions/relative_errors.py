"""Metrics of the error relative to an auxiliary column: a baseline prediction, or a scale.

A row that lacks the auxiliary column is skipped in both the numerator and the denominator. So a
loss may take that column as a parameter without using it.
"""

from __future__ import annotations

from math import inf

from fitexpr.metric_definitions.elementwise import (
    Values,
    divide_or_nan,
    positive_or_nan,
    sqrt,
    where,
)
from fitexpr.metric_definitions.moments import Moments
from fitexpr.metric_definitions.registry import define_metric
from fitexpr.metric_definitions.terms import make_presence_term, stored_as
from fitexpr.runtime.jit import jit_inline


@jit_inline
def _raise_to_power_1_or_2(error: Values, power: float) -> Values:
    """Return `error ** power` for a `power` of 1 or 2, without the cost of calling `pow`."""
    return error * error if power == 2 else error


@stored_as("paired_error", options=("power",))
def _compute_model_error_power(
    truth: Values, pred: Values, baseline: Values, power: float
) -> Values:
    return _raise_to_power_1_or_2(abs(truth - pred), power)


@stored_as("baseline_error", options=("power",))
def _compute_baseline_error_power(truth: Values, baseline: Values, power: float) -> Values:
    return _raise_to_power_1_or_2(abs(truth - baseline), power)


@stored_as("scaled_error", options=("power",))
def _compute_scaled_error_power(truth: Values, pred: Values, scale: Values, power: float) -> Values:
    return _raise_to_power_1_or_2(abs(truth - pred) / positive_or_nan(scale), power)


@stored_as("has_scale")
def has_scale(scale: Values) -> Values:
    """Return 1 where `scale` is a valid divisor, and 0 elsewhere."""
    return where(scale > 0, 1.0, 0.0)


def count_rows_with_inputs(input_names: tuple[str, ...], m: Moments) -> Values:
    """Return the number of rows used that have all the auxiliary inputs in `input_names`."""
    return m.reduce(make_presence_term("count", input_names))


@define_metric(
    "Rows used that have a baseline", better=None, is_count=True, auxiliary_inputs=["baseline"]
)
def n_baseline(m: Moments) -> Values:
    """Count the rows behind `skill` and `relative_mae`.

    A summary that has `n` and one of those metrics adds this count after `n`.

    Examples:
        >>> fx.n_baseline([1, 2, 3], [1, 2, None], baseline=[2, None, 2])
        1
    """
    return count_rows_with_inputs(("baseline",), m)


@define_metric(
    "Rows used that have a scale", better=None, is_count=True, auxiliary_inputs=["scale"]
)
def n_scale(m: Moments) -> Values:
    """Count the rows behind `mase` and `rmsse`.

    A summary that has `n` and one of those metrics adds this count after `n`.

    Args:
        scale: A column or a number, as for `mase`.

    Examples:
        >>> fx.n_scale([1, 2, 3], [1, 2, None], scale=[2, None, 2])
        1
    """
    return count_rows_with_inputs(("scale",), m)


@define_metric(
    "1 − SSE / Σw(y − baseline)²", better="higher", bounds=(-inf, 1), auxiliary_inputs=["baseline"]
)
def skill(m: Moments) -> Values:
    """Compute the fraction of a baseline's squared error that the prediction removes.

    It is also called the out-of-sample R².

    References:
        Murphy (1988). Skill scores based on the mean square error and their relationships to the
        correlation coefficient. Monthly Weather Review 116(12).

    Examples:
        >>> round(fx.skill([1, 2, 3, 4], [1, 2, 3, 5], baseline=[2, 2, 2, 2]), 4)
        0.8333
    """
    model_sse = m.total(_compute_model_error_power, power=2)
    return 1 - divide_or_nan(model_sse, m.total(_compute_baseline_error_power, power=2))


@define_metric("Σw|y − ŷ| / Σw|y − baseline|", better="lower", auxiliary_inputs=["baseline"])
def relative_mae(m: Moments) -> Values:
    """Compute the absolute error as a fraction of a baseline's.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.relative_mae([1, 2, 3, 4], [1, 2, 3, 5], baseline=[2, 2, 2, 2])
        0.25
    """
    model_error = m.total(_compute_model_error_power, power=1)
    return divide_or_nan(model_error, m.total(_compute_baseline_error_power, power=1))


@define_metric("The mean of |y − ŷ| / scale", better="lower", auxiliary_inputs=["scale"])
def mase(m: Moments) -> Values:
    """Compute the mean absolute scaled error.

    Args:
        scale: A column or a number, in the units of the truth and above 0. It is usually the MAE of
            a naive forecast on the training data. A frame's methods also take the table from
            `naive_scale`. A row without a scale is skipped.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.mase([1, 2, 3, 4], [1, 2, 3, 5], scale=[2, 2, 2, 2])
        0.125
    """
    return divide_or_nan(m.total(_compute_scaled_error_power, power=1), m.total(has_scale))


@define_metric(
    "The root of the mean of ((y − ŷ) / scale)²", better="lower", auxiliary_inputs=["scale"]
)
def rmsse(m: Moments) -> Values:
    """Compute the root mean squared scaled error.

    Args:
        scale: A column or a number, in the units of the truth and above 0. It is usually the RMSE,
            not the MSE, of a naive forecast on the training data. A frame's methods also take the
            table from `naive_scale`. A row without a scale is skipped.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.rmsse([1, 2, 3, 4], [1, 2, 3, 5], scale=[2, 2, 2, 2])
        0.25
    """
    return sqrt(divide_or_nan(m.total(_compute_scaled_error_power, power=2), m.total(has_scale)))
