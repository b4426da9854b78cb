"""Row counts, sums of squares, and the metrics and information criteria built from them."""

from __future__ import annotations

from math import inf, pi
from typing import Literal

from fitexpr.core.validation import check_choice, check_integer_at_least
from fitexpr.metric_definitions.elementwise import (
    Values,
    divide_or_nan,
    log,
    positive_or_nan,
    sqrt,
    where,
)
from fitexpr.metric_definitions.moments import Moments
from fitexpr.metric_definitions.registry import define_metric
from fitexpr.metric_definitions.terms import stored_as


@define_metric("Rows used", better=None, is_count=True, pred="optional")
def n(m: Moments) -> Values:
    """Count the rows used.

    A row of weight 5 counts once, and a row of weight 0 does not count.

    Examples:
        >>> fx.n([1, 2, 3], [1, None, 3])
        2
    """
    return m.n


@define_metric("Rows left out for a missing value", better=None, is_count=True, pred="optional")
def n_missing(m: Moments) -> Values:
    """Count the rows skipped for a missing truth, prediction or weight.

    Examples:
        >>> fx.n_missing([1, 2, 3], [1, None, 3])
        1
    """
    return m.n_missing


@define_metric("Σw(y − ȳ)²", better=None, pred="optional")
def sst(m: Moments) -> Values:
    """Compute the total sum of squares.

    Pass `pred` to get the SST inside `r2`, which covers the same rows as `ssr` and `sse`.

    Examples:
        >>> fx.sst([1, 2, 3, 100], [1, 2, 4, None])
        2.0
    """
    return m.sst


@define_metric("Σw(ŷ − ȳ)²", better=None)
def ssr(m: Moments) -> Values:
    """Compute the regression sum of squares.

    statsmodels uses this name for the residual sum of squares, which is `sse` here.

    Examples:
        >>> fx.ssr([1, 2, 3, 4], [1, 2, 3, 5])
        9.0
    """
    # An infinite prediction makes `pred_ss` NaN, but is infinitely far from ȳ.
    return where(m.sse == inf, m.sst + inf, m.pred_ss + m.weight * m.mean_gap * m.mean_gap)


@define_metric("Σw(y − ŷ)²", better="lower")
def sse(m: Moments) -> Values:
    """Compute the sum of squared errors, or residual sum of squares.

    Examples:
        >>> fx.sse([1, 2, 3, 4], [1, 2, 3, 5])
        1.0
    """
    return m.sse


@define_metric("2Σw(y − ŷ)(ŷ − ȳ)", better=None, bounds=(-inf, inf))
def cross_term(m: Moments) -> Values:
    """Compute the remainder of SST after SSR and SSE.

    It is 0 for a least-squares fit with an intercept, on the rows that it was fitted to.

    Examples:
        >>> fx.cross_term([1, 2, 3, 4], [1, 2, 3, 5])
        -5.0
    """
    return m.sst - ssr(m) - m.sse


@define_metric("SSE / Σw", better="lower")
def mse(m: Moments, *, divisor: Literal["weights", "n"] = "weights") -> Values:
    """Compute the mean squared error.

    Args:
        divisor: "weights" divides SSE by Σw. "n" divides it by the number of rows, as curve fitting
            does.

    Examples:
        >>> fx.mse([1, 2, 3, 4], [1, 2, 3, 5])
        0.25
    """
    check_choice("divisor", divisor, ("weights", "n"))
    return m.sse / (m.weight if divisor == "weights" else m.n)


@define_metric("√MSE", better="lower", power_of=("mse", 0.5))
def rmse(m: Moments, *, divisor: Literal["weights", "n"] = "weights") -> Values:
    """Compute the root mean squared error.

    Args:
        divisor: "weights" divides SSE by Σw. "n" divides it by the number of rows, as curve fitting
            does.

    Examples:
        >>> fx.rmse([1, 2, 3, 4], [1, 2, 3, 5])
        0.5
    """
    return sqrt(mse(m, divisor=divisor))


@define_metric("1 − SSE / SST", better="higher", bounds=(-inf, 1))
def r2(m: Moments) -> Values:
    """Compute R², the coefficient of determination.

    It is negative if the prediction is worse than the mean, and undefined for a constant truth.
    Hydrology calls it the Nash-Sutcliffe efficiency.

    References:
        Kvålseth (1985). Cautionary note about R². The American Statistician 39(4).

    Examples:
        >>> fx.r2([1, 2, 3, 4], [1, 2, 3, 5])
        0.8
    """
    return compute_r_squared(m.sse, m.sst)


@define_metric(
    "1 − SSE / the sum of the pooled segments' own SST", better="higher", bounds=(-inf, 1)
)
def within_r2(m: Moments) -> Values:
    """Compute R² against each segment's mean.

    It differs from `r2` only where segments are pooled: in subtotals, and in a state's summary by
    coarser keys. There `r2` can be high merely because the segments differ.

    Examples:
        >>> fx.within_r2([1, 2, 3, 4], [1, 2, 3, 5])
        0.8
    """
    return compute_r_squared(m.sse, m.within_ss)


@define_metric("SSR / SST", better=None)
def explained_ratio(m: Moments) -> Values:
    """Compute the regression sum of squares as a fraction of the total.

    It equals `r2` only if `cross_term` is 0.

    References:
        Kvålseth (1985). Cautionary note about R². The American Statistician 39(4).

    Examples:
        >>> fx.explained_ratio([1, 2, 3, 4], [1, 2, 3, 5])
        1.8
    """
    return divide_or_nan(ssr(m), m.sst)


@define_metric("1 − (SSE / (n − k − 1)) / (SST / (n − 1))", better="higher", bounds=(-inf, 1))
def adj_r2(m: Moments, *, n_predictors: int) -> Values:
    """Compute R² adjusted for the number of predictors.

    It is undefined unless n exceeds k + 1.

    Args:
        n_predictors: k, the number of predictors. It does not count the intercept.

    References:
        Ezekiel (1930). Methods of Correlation Analysis.

    Examples:
        >>> fx.adj_r2([1, 2, 3, 4], [1, 2, 3, 5], n_predictors=1)
        0.7
    """
    return compute_adjusted_r_squared(
        m.sse, m.sst, m.n - count_parameters_with_intercept(n_predictors), m.n - 1
    )


@define_metric("√(SSE / (n − k − 1))", better="lower")
def residual_se(m: Moments, *, n_predictors: int) -> Values:
    """Compute the residual standard error.

    It is undefined unless n exceeds k + 1.

    Args:
        n_predictors: k, the number of predictors. It does not count the intercept.

    Examples:
        >>> fx.residual_se([1, 2, 3, 4], [1, 2, 3, 5], n_predictors=2)
        1.0
    """
    return sqrt(m.sse / positive_or_nan(m.n - count_parameters_with_intercept(n_predictors)))


@define_metric("2(k + 1) + n log(2π SSE / n) + n − Σ log w", better="lower", bounds=(-inf, inf))
def aic(m: Moments, *, n_predictors: int) -> Values:
    """Compute Akaike's information criterion, for normal errors.

    It matches OLS and WLS in statsmodels. R also counts the variance as a parameter, so its value
    is 2 higher.

    Args:
        n_predictors: k, the number of predictors. It does not count the intercept.

    References:
        Akaike (1974). A new look at the statistical model identification. IEEE Transactions on
        Automatic Control 19(6).

    Examples:
        >>> round(fx.aic([1, 2, 3, 4], [1, 2, 3, 5], n_predictors=1), 4)
        9.8063
    """
    deviance = compute_minus_twice_log_likelihood(m.n, m.sse, sum_log_weights(m))
    return deviance + 2 * count_parameters_with_intercept(n_predictors)


@define_metric(
    "(k + 1) log n + n log(2π SSE / n) + n − Σ log w", better="lower", bounds=(-inf, inf)
)
def bic(m: Moments, *, n_predictors: int) -> Values:
    """Compute the Bayesian information criterion, for normal errors.

    It matches OLS and WLS in statsmodels. R also counts the variance as a parameter, so its value
    is log n higher.

    Args:
        n_predictors: k, the number of predictors. It does not count the intercept.

    References:
        Schwarz (1978). Estimating the dimension of a model. The Annals of Statistics 6(2).

    Examples:
        >>> round(fx.bic([1, 2, 3, 4], [1, 2, 3, 5], n_predictors=1), 4)
        8.5789
    """
    deviance = compute_minus_twice_log_likelihood(m.n, m.sse, sum_log_weights(m))
    return deviance + log(m.n) * count_parameters_with_intercept(n_predictors)


def count_parameters_with_intercept(n_predictors: int) -> int:
    """Validate `n_predictors`, and return it plus 1 for the intercept."""
    return check_integer_at_least("n_predictors", n_predictors, minimum=0) + 1


def compute_r_squared(sse: Values, sst: Values) -> Values:
    """Return 1 − `sse` / `sst`, or NaN where `sst` is 0."""
    return 1 - divide_or_nan(sse, sst)


def compute_adjusted_r_squared(
    sse: Values, sst: Values, df_resid: Values, df_total: Values
) -> Values:
    """Return the R² of the mean squares, or NaN where `df_resid` is not above 0."""
    return compute_r_squared(sse * df_total / positive_or_nan(df_resid), sst)


def compute_minus_twice_log_likelihood(n: Values, sse: Values, log_weights: Values) -> Values:
    """Return −2 log L for `n` normal errors of variance σ² / w. `log_weights` is Σ log w."""
    return n * (log(2 * pi * sse / n) + 1) - log_weights


def sum_log_weights(m: Moments) -> Values:
    """Return Σ log w for each group."""
    return m.total(_compute_log_weight_over_weight)


@stored_as("log_weight")
def _compute_log_weight_over_weight(weights: Values) -> Values:
    return log(weights) / weights  # The sum multiplies by the weight again.
