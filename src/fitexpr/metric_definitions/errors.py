"""Metrics of the magnitude of the errors. Percentages are returned as fractions."""

from __future__ import annotations

from math import inf
from typing import Literal

from fitexpr.core.validation import check_choice, check_finite_number
from fitexpr.metric_definitions.elementwise import (
    Values,
    divide_or_nan,
    log1p,
    positive_or_nan,
    sqrt,
    where,
)
from fitexpr.metric_definitions.moments import Moments, get_nonzero_truth_mean_or_nan
from fitexpr.metric_definitions.registry import define_metric
from fitexpr.metric_definitions.sums_of_squares import rmse
from fitexpr.metric_definitions.terms import stored_as
from fitexpr.runtime.jit import jit_inline


@stored_as("error")
def _compute_pred_minus_truth(truth: Values, pred: Values) -> Values:
    return pred - truth


@stored_as("absolute_error")
def _compute_absolute_error(truth: Values, pred: Values) -> Values:
    return abs(truth - pred)


@stored_as("absolute_truth")
def _compute_absolute_truth(truth: Values) -> Values:
    return abs(truth)


@stored_as("truth")
def _get_truth(truth: Values) -> Values:
    return truth


@stored_as("negated_truth")
def _negate_truth(truth: Values) -> Values:
    return -truth


@stored_as("percentage_error")
def _compute_absolute_percentage_error(truth: Values, pred: Values) -> Values:
    return abs(divide_or_nan(truth - pred, truth))


@stored_as("symmetric_percentage_error")
def _compute_smape_loss(truth: Values, pred: Values) -> Values:
    error = abs(truth - pred)
    return where(error == 0, 0.0, 2 * error / (abs(truth) + abs(pred)))


@stored_as("squared_log_error")
def _compute_squared_log_error(truth: Values, pred: Values) -> Values:
    # Take one logarithm of a ratio, since a difference of two would cancel at a large offset.
    smaller = where(truth < pred, truth, pred)
    return log1p(abs(truth - pred) / positive_or_nan(1 + smaller)) ** 2


@stored_as("huber", options=("delta",))
def _compute_huber_loss(truth: Values, pred: Values, delta: float) -> Values:
    error = abs(truth - pred)
    clipped_error = where(error > delta, delta, error)
    return clipped_error * (error - clipped_error / 2)


@stored_as("pinball", options=("quantile",))
def _compute_pinball_loss(truth: Values, pred: Values, quantile: float) -> Values:
    shortfall = truth - pred
    return shortfall * where(shortfall < 0, quantile - 1, quantile)


pinball_loss = jit_inline(_compute_pinball_loss)


@define_metric("The mean of |y − ŷ|", better="lower")
def mae(m: Moments) -> Values:
    """Compute the mean absolute error.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.mae([1, 2, 3, 4], [1, 2, 3, 5])
        0.25
    """
    return m.mean(_compute_absolute_error)


@define_metric("The mean of ŷ − y", better="zero", bounds=(-inf, inf))
def bias(m: Moments) -> Values:
    """Compute the mean error, which is positive if the prediction is too high.

    Examples:
        >>> fx.bias([1, 2, 3, 4], [1, 2, 3, 5])
        0.25
    """
    return m.mean(_compute_pred_minus_truth)


@define_metric("The largest |y − ŷ|", better="lower")
def max_error(m: Moments) -> Values:
    """Compute the largest absolute error.

    Weights only select the rows.

    Examples:
        >>> fx.max_error([1, 2, 3, 4], [1, 2, 3, 5])
        1.0
    """
    return m.largest(_compute_absolute_error)


@define_metric("The median of |y − ŷ|", better="lower")
def median_ae(m: Moments) -> Values:
    """Compute the median absolute error.

    If exactly half the weight ends at a value, the result is the midpoint to the next value. It
    needs all rows at once, so subtotals, states and windows reject it.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.median_ae([0, 0, 0, 0], [1, 2, 3, 50])
        2.5
    """
    return m.median(_compute_absolute_error)


@define_metric("The mean of |y − ŷ| / |y|", better="lower")
def mape(m: Moments) -> Values:
    """Compute the mean absolute percentage error, as a fraction.

    It is undefined if any truth is 0, unlike `wape`.

    References:
        Hyndman and Koehler (2006). Another look at measures of forecast accuracy. International
        Journal of Forecasting 22(4).

    Examples:
        >>> fx.mape([1, 2, 3, 4], [1, 2, 3, 5])
        0.0625
    """
    return m.mean(_compute_absolute_percentage_error)


@define_metric(
    "The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0", better="lower", bounds=(0, 2)
)
def smape(m: Moments) -> Values:
    """Compute the symmetric mean absolute percentage error, as a fraction.

    A prediction of 0 for a truth of 0 counts as a row with no error.

    References:
        Makridakis, Spiliotis and Assimakopoulos (2020). The M4 Competition: 100,000 time series and
        61 forecasting methods. International Journal of Forecasting 36(1).

    Examples:
        >>> fx.smape([0, 0, 4, 6], [0, 0, 4, 2])
        0.25
    """
    return m.mean(_compute_smape_loss)


@define_metric("Σw|y − ŷ| / Σw|y|", better="lower")
def wape(m: Moments) -> Values:
    """Compute the weighted absolute percentage error, as a fraction.

    It is undefined if every truth is 0.

    References:
        Kolassa and Schütz (2007). Advantages of the MAD/Mean ratio over the MAPE. Foresight 6.

    Examples:
        >>> fx.wape([1, 2, 3, 4], [1, 2, 3, 5])
        0.1
    """
    return divide_or_nan(m.total(_compute_absolute_error), m.total(_compute_absolute_truth))


@define_metric("The mean of (log(1 + y) − log(1 + ŷ))²", better="lower")
def msle(m: Moments) -> Values:
    """Compute the mean squared logarithmic error.

    It is undefined if any truth or prediction is −1 or less.

    Examples:
        >>> round(fx.msle([1, 2, 3, 4], [1, 2, 3, 5]), 5)
        0.00831
    """
    return m.mean(_compute_squared_log_error)


@define_metric("√MSLE", better="lower", power_of=("msle", 0.5))
def rmsle(m: Moments) -> Values:
    """Compute the root mean squared logarithmic error.

    It is undefined if any truth or prediction is −1 or less.

    Examples:
        >>> round(fx.rmsle([1, 2, 3, 4], [1, 2, 3, 5]), 4)
        0.0912
    """
    return sqrt(msle(m))


@define_metric("RMSE / |ȳ|", better="lower")
def nrmse(m: Moments, *, normalizer: Literal["mean", "sd", "range"] = "mean") -> Values:
    """Compute RMSE relative to the magnitude of the truth.

    It is undefined if the divisor is 0, or for a mean, 0 up to rounding.

    Args:
        normalizer: The divisor: "mean" for |ȳ|, "sd" for the standard deviation of the truth
            (dividing by Σw), or "range" for its maximum minus its minimum.

    Examples:
        >>> fx.nrmse([1, 2, 3, 4], [1, 2, 3, 5])
        0.2
    """
    check_choice("normalizer", normalizer, ("mean", "sd", "range"))
    if normalizer == "mean":
        divisor = abs(get_nonzero_truth_mean_or_nan(m))
    elif normalizer == "sd":
        divisor = sqrt(m.sst / m.weight)
    else:
        divisor = m.largest(_get_truth) + m.largest(_negate_truth)
    return divide_or_nan(rmse(m), divisor)


@define_metric(
    "The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond", better="lower"
)
def huber(m: Moments, *, delta: float = 1.0) -> Values:
    """Compute the mean Huber loss.

    Args:
        delta: δ, the absolute error at which the loss changes from quadratic to linear. It must be
            above 0.

    References:
        Huber (1964). Robust estimation of a location parameter. The Annals of Mathematical
        Statistics 35(1).

    Examples:
        >>> fx.huber([1, 2, 3, 4], [1, 2, 3, 5], delta=0.5)
        0.09375
    """
    if check_finite_number("delta", delta) <= 0:
        raise ValueError(f"`delta` must be above 0, got {delta!r}")
    return m.mean(_compute_huber_loss, delta=delta)


@define_metric("The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere", better="lower")
def pinball(m: Moments, *, quantile: float = 0.5) -> Values:
    """Compute the mean pinball loss of a predicted quantile.

    Args:
        quantile: q, the level of the quantile that `pred` estimates, from 0 to 1.

    References:
        Koenker and Bassett (1978). Regression quantiles. Econometrica 46(1).

    Examples:
        >>> fx.pinball([1, 2, 3, 4], [1, 2, 3, 5], quantile=0.75)
        0.0625
    """
    if not 0 <= check_finite_number("quantile", quantile) <= 1:
        raise ValueError(f"`quantile` must be from 0 to 1, got {quantile!r}")
    return m.mean(_compute_pinball_loss, quantile=quantile)
