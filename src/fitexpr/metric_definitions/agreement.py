"""Metrics of the agreement between the truth and the prediction, in mean and in covariation."""

from __future__ import annotations

from math import inf, nan

from fitexpr.metric_definitions.elementwise import Values, clip, divide_or_nan, sqrt, where
from fitexpr.metric_definitions.moments import (
    Moments,
    get_nonzero_truth_mean_or_nan,
    mask_near_zero_mean,
)
from fitexpr.metric_definitions.registry import define_metric
from fitexpr.metric_definitions.sums_of_squares import compute_r_squared


@define_metric("Σw", better=None, pred="optional")
def total_weight(m: Moments) -> Values:
    """Compute the total weight of the rows used, such as their exposure.

    Examples:
        >>> fx.total_weight([1, 2, None], weights=[0.5, 1, 1])
        1.5
    """
    return m.weight


@define_metric("ȳ", better=None, bounds=(-inf, inf), pred="optional")
def truth_mean(m: Moments) -> Values:
    """Compute the mean of the truth.

    It is undefined if any truth is infinite.

    Examples:
        >>> fx.truth_mean([1, 2, 6], [1, 3, None])
        1.5
    """
    return _mask_non_finite(m.truth_mean)


@define_metric("The mean of ŷ", better=None, bounds=(-inf, inf))
def pred_mean(m: Moments) -> Values:
    """Compute the mean of the prediction.

    It is undefined if any prediction is infinite.

    Examples:
        >>> fx.pred_mean([1, 2, None], [1, 3, 8])
        2.0
    """
    return _mask_non_finite(m.pred_mean)


@define_metric("bias / |ȳ|", better="zero", bounds=(-inf, inf))
def percent_bias(m: Moments) -> Values:
    """Compute the bias as a fraction of the mean of the truth.

    It is positive if the prediction is too high, and undefined if ȳ is 0 up to rounding.

    Examples:
        >>> fx.percent_bias([1, 2, 3, 4], [1, 2, 3, 5])
        0.1
    """
    return _mask_non_finite(m.mean_gap) / abs(get_nonzero_truth_mean_or_nan(m))


@define_metric("Σwy / Σwŷ", better="one", bounds=(-inf, inf))
def actual_to_expected(m: Moments) -> Values:
    """Compute the ratio of the total truth to the total prediction.

    It is above 1 if the prediction is too low, and undefined if the mean prediction is 0 up to
    rounding.

    Examples:
        >>> fx.actual_to_expected([1, 2, 3, 4], [1, 2, 2, 3])
        1.25
    """
    return truth_mean(m) / mask_near_zero_mean(pred_mean(m), m.pred_ss / m.weight)


@define_metric("1 − var(y − ŷ) / var(y)", better="higher", bounds=(-inf, 1))
def explained_variance(m: Moments) -> Values:
    """Compute the explained variance score, which is R² without the bias.

    It is undefined for a constant truth.

    Examples:
        >>> fx.explained_variance([1, 2, 3], [11, 12, 13])
        1.0
    """
    return clip(divide_or_nan(2 * m.co_moment - m.pred_ss, m.sst), None, 1.0)


@define_metric("cov(y, ŷ) / (sd(y) sd(ŷ))", better="higher", bounds=(-1, 1))
def corr(m: Moments) -> Values:
    """Compute Pearson's correlation.

    It is undefined if the truth or the prediction is constant.

    References:
        Pearson (1895). Note on regression and inheritance in the case of two parents. Proceedings
        of the Royal Society of London 58.

    Examples:
        >>> fx.corr([1, 2, 3], [11, 12, 13])
        1.0
    """
    # Multiply two ratios, since the product of the sums of squares could overflow.
    slope = divide_or_nan(m.co_moment, m.sst)
    return clip(slope * divide_or_nan(sqrt(m.sst), sqrt(m.pred_ss)), -1.0, 1.0)


@define_metric("corr²", better="higher", bounds=(0, 1), power_of=("corr", 2))
def squared_corr(m: Moments) -> Values:
    """Compute the squared correlation, which some libraries call R².

    Unlike `r2`, it ignores a bias or a wrong scale in the prediction.

    References:
        Kvålseth (1985). Cautionary note about R². The American Statistician 39(4).

    Examples:
        >>> fx.squared_corr([1, 2, 3], [11, 12, 13]), fx.r2([1, 2, 3], [11, 12, 13])
        (1.0, -149.0)
    """
    return corr(m) ** 2


@define_metric("1 − SSE / Σwy²", better="higher", bounds=(-inf, 1))
def r2_uncentered(m: Moments) -> Values:
    """Compute R² against a prediction of 0, as for a model without an intercept.

    References:
        Kvålseth (1985). Cautionary note about R². The American Statistician 39(4).

    Examples:
        >>> round(fx.r2_uncentered([1, 2, 3, 4], [1, 2, 3, 5]), 4)
        0.9667
    """
    return compute_r_squared(m.sse, m.sst + m.weight * m.truth_mean**2)


@define_metric("2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²)", better="higher", bounds=(-1, 1))
def ccc(m: Moments) -> Values:
    """Compute Lin's concordance correlation, which measures agreement with the line ŷ = y.

    The variances divide by Σw.

    References:
        Lin (1989). A concordance correlation coefficient to evaluate reproducibility. Biometrics
        45(1).

    Examples:
        >>> round(fx.ccc([1, 2, 3, 4], [1, 2, 3, 5]), 4)
        0.9286
    """
    denominator = m.sst + m.pred_ss + m.weight * m.mean_gap**2
    return clip(divide_or_nan(2 * m.co_moment, denominator), -1.0, 1.0)


@define_metric(
    "1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²)", better="higher", bounds=(-inf, 1)
)
def kge(m: Moments) -> Values:
    """Compute the Kling-Gupta efficiency.

    It is undefined if the truth or the prediction is constant, or if ȳ is 0 up to rounding.

    References:
        Gupta, Kling, Yilmaz and Martinez (2009). Decomposition of the mean squared error and NSE
        performance criteria. Journal of Hydrology 377.

    Examples:
        >>> round(fx.kge([1, 2, 3, 4], [1, 2, 3, 5]), 4)
        0.6616
    """
    sd_ratio = divide_or_nan(sqrt(m.pred_ss), sqrt(m.sst))
    relative_bias = m.mean_gap / get_nonzero_truth_mean_or_nan(m)
    return 1 - sqrt((corr(m) - 1) ** 2 + (sd_ratio - 1) ** 2 + relative_bias**2)


@define_metric("cov(y, ŷ) / var(ŷ)", better="one", bounds=(-inf, inf))
def calibration_slope(m: Moments) -> Values:
    """Compute the slope of the truth regressed on the prediction.

    It is undefined for a constant prediction.

    References:
        Mincer and Zarnowitz (1969). The evaluation of economic forecasts. In Economic Forecasts and
        Expectations, NBER.

    Examples:
        >>> fx.calibration_slope([1, 2, 3], [11, 12, 13])
        1.0
    """
    return divide_or_nan(m.co_moment, m.pred_ss)


@define_metric("ȳ − slope · mean(ŷ)", better="zero", bounds=(-inf, inf))
def calibration_intercept(m: Moments) -> Values:
    """Compute the intercept of the truth regressed on the prediction.

    It is undefined for a constant prediction.

    References:
        Mincer and Zarnowitz (1969). The evaluation of economic forecasts. In Economic Forecasts and
        Expectations, NBER.

    Examples:
        >>> fx.calibration_intercept([1, 2, 3], [11, 12, 13])
        -10.0
    """
    return (1 - calibration_slope(m)) * m.pred_mean - m.mean_gap


def _mask_non_finite(mean: Values) -> Values:
    """Return NaN for a non-finite `mean`, which would be inf or NaN depending on the row order."""
    return where(abs(mean) < inf, mean, nan)
