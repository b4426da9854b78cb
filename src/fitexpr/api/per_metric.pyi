# Written by `make stubs` from the metrics' formulas. Edit those instead.

from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar, overload

import polars as pl

from fitexpr.api.functions import Data, Input
from fitexpr.api.namespace import Namespace
from fitexpr.runtime.aliases import Column, Columns, Missing
from fitexpr.aggregation.operations import RowsRule

_Score = TypeVar("_Score")
_Scores = TypeVar("_Scores")

__all__ = ['n', 'n_missing', 'sst', 'ssr', 'sse', 'cross_term', 'mse', 'rmse', 'r2', 'within_r2', 'explained_ratio', 'adj_r2', 'residual_se', 'aic', 'bic', 'mae', 'bias', 'max_error', 'median_ae', 'mape', 'smape', 'wape', 'msle', 'rmsle', 'nrmse', 'huber', 'pinball', 'explained_variance', 'corr', 'squared_corr', 'r2_uncentered', 'ccc', 'kge', 'calibration_slope', 'calibration_intercept', 'total_weight', 'truth_mean', 'pred_mean', 'percent_bias', 'actual_to_expected', 'spearman', 'gini', 'poisson_deviance', 'gamma_deviance', 'tweedie_deviance', 'd2_tweedie', 'n_baseline', 'n_scale', 'skill', 'relative_mae', 'mase', 'rmsse', 'coverage', 'interval_width', 'interval_score']

@overload
def n(truth: str | pl.Expr, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The number of rows used. n = Rows used. From 0 to inf."""
@overload
def n(truth: Data, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The number of rows used. n = Rows used. From 0 to inf."""
@overload
def n_missing(truth: str | pl.Expr, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
@overload
def n_missing(truth: Data, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
@overload
def sst(truth: str | pl.Expr, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
@overload
def sst(truth: Data, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
@overload
def ssr(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
@overload
def ssr(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
@overload
def sse(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
@overload
def sse(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
@overload
def cross_term(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
@overload
def cross_term(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
@overload
def mse(truth: str | pl.Expr, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
@overload
def mse(truth: Data, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
@overload
def rmse(truth: str | pl.Expr, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
@overload
def rmse(truth: Data, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
@overload
def r2(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
@overload
def r2(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
@overload
def within_r2(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
@overload
def within_r2(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
@overload
def explained_ratio(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
@overload
def explained_ratio(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
@overload
def adj_r2(truth: str | pl.Expr, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
@overload
def adj_r2(truth: Data, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> float:
    """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
@overload
def residual_se(truth: str | pl.Expr, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
@overload
def residual_se(truth: Data, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
@overload
def aic(truth: str | pl.Expr, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
@overload
def aic(truth: Data, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> float:
    """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
@overload
def bic(truth: str | pl.Expr, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
@overload
def bic(truth: Data, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
@overload
def mae(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
@overload
def mae(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
@overload
def bias(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
@overload
def bias(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
@overload
def max_error(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
@overload
def max_error(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
@overload
def median_ae(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
@overload
def median_ae(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
@overload
def mape(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
@overload
def mape(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
@overload
def smape(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
@overload
def smape(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
@overload
def wape(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
@overload
def wape(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
@overload
def msle(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
@overload
def msle(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
@overload
def rmsle(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
@overload
def rmsle(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
@overload
def nrmse(truth: str | pl.Expr, pred: Input, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
@overload
def nrmse(truth: Data, pred: Input, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Input | None = None, missing: Missing = 'drop') -> float:
    """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
@overload
def huber(truth: str | pl.Expr, pred: Input, *, delta: float | Mapping[Any, float] = 1.0, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
@overload
def huber(truth: Data, pred: Input, *, delta: float | Mapping[Any, float] = 1.0, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
@overload
def pinball(truth: str | pl.Expr, pred: Input, *, quantile: float | Mapping[Any, float] = 0.5, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
@overload
def pinball(truth: Data, pred: Input, *, quantile: float | Mapping[Any, float] = 0.5, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
@overload
def explained_variance(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
@overload
def explained_variance(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
@overload
def corr(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
@overload
def corr(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
@overload
def squared_corr(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
@overload
def squared_corr(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
@overload
def r2_uncentered(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
@overload
def r2_uncentered(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
@overload
def ccc(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
@overload
def ccc(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
@overload
def kge(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
@overload
def kge(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
@overload
def calibration_slope(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
@overload
def calibration_slope(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
@overload
def calibration_intercept(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
@overload
def calibration_intercept(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
@overload
def total_weight(truth: str | pl.Expr, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
@overload
def total_weight(truth: Data, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
@overload
def truth_mean(truth: str | pl.Expr, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
@overload
def truth_mean(truth: Data, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
@overload
def pred_mean(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
@overload
def pred_mean(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
@overload
def percent_bias(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
@overload
def percent_bias(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
@overload
def actual_to_expected(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
@overload
def actual_to_expected(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
@overload
def spearman(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
@overload
def spearman(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
@overload
def gini(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
@overload
def gini(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
@overload
def poisson_deviance(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
@overload
def poisson_deviance(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
@overload
def gamma_deviance(truth: str | pl.Expr, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
@overload
def gamma_deviance(truth: Data, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
@overload
def tweedie_deviance(truth: str | pl.Expr, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
@overload
def tweedie_deviance(truth: Data, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
@overload
def d2_tweedie(truth: str | pl.Expr, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
@overload
def d2_tweedie(truth: Data, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
@overload
def n_baseline(truth: str | pl.Expr, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
@overload
def n_baseline(truth: Data, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
@overload
def n_scale(truth: str | pl.Expr, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
@overload
def n_scale(truth: Data, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
@overload
def skill(truth: str | pl.Expr, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
@overload
def skill(truth: Data, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
@overload
def relative_mae(truth: str | pl.Expr, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
@overload
def relative_mae(truth: Data, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
@overload
def mase(truth: str | pl.Expr, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
@overload
def mase(truth: Data, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
@overload
def rmsse(truth: str | pl.Expr, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
@overload
def rmsse(truth: Data, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
@overload
def coverage(truth: str | pl.Expr, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
@overload
def coverage(truth: Data, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
@overload
def interval_width(truth: str | pl.Expr, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
@overload
def interval_width(truth: Data, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
@overload
def interval_score(truth: str | pl.Expr, low: Input | float, high: Input | float, *, level: float | Mapping[Any, float], weights: Input | None = None, missing: Missing = 'drop') -> pl.Expr:
    """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""
@overload
def interval_score(truth: Data, low: Input | float, high: Input | float, *, level: float | Mapping[Any, float], weights: Input | None = None, missing: Missing = 'drop') -> float:
    """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""

class ColumnMetrics(Namespace, Generic[_Score]):
    def n(self, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The number of rows used. n = Rows used. From 0 to inf."""
    def n_missing(self, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
    def sst(self, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
    def ssr(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
    def sse(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
    def cross_term(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
    def mse(self, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
    def rmse(self, pred: Input, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
    def r2(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
    def within_r2(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
    def explained_ratio(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
    def adj_r2(self, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
    def residual_se(self, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
    def aic(self, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    def bic(self, pred: Input, *, n_predictors: int | Mapping[Any, int], weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    def mae(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
    def bias(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
    def max_error(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
    def median_ae(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
    def mape(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
    def smape(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
    def wape(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
    def msle(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
    def rmsle(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
    def nrmse(self, pred: Input, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
    def huber(self, pred: Input, *, delta: float | Mapping[Any, float] = 1.0, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
    def pinball(self, pred: Input, *, quantile: float | Mapping[Any, float] = 0.5, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
    def explained_variance(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
    def corr(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
    def squared_corr(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
    def r2_uncentered(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
    def ccc(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
    def kge(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
    def calibration_slope(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
    def calibration_intercept(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
    def total_weight(self, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
    def truth_mean(self, pred: Input | None = None, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
    def pred_mean(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
    def percent_bias(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
    def actual_to_expected(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
    def spearman(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
    def gini(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
    def poisson_deviance(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
    def gamma_deviance(self, pred: Input, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
    def tweedie_deviance(self, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
    def d2_tweedie(self, pred: Input, *, power: float | Mapping[Any, float] = 0.0, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
    def n_baseline(self, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
    def n_scale(self, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
    def skill(self, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
    def relative_mae(self, pred: Input, *, baseline: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
    def mase(self, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
    def rmsse(self, pred: Input, *, scale: Input | float, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
    def coverage(self, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
    def interval_width(self, low: Input | float, high: Input | float, *, weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
    def interval_score(self, low: Input | float, high: Input | float, *, level: float | Mapping[Any, float], weights: Input | None = None, missing: Missing = 'drop') -> _Score:
        """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""

class FrameMetrics(Namespace, Generic[_Score, _Scores]):
    @overload
    def n(self, truth: Column, pred: Input | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The number of rows used. n = Rows used. From 0 to inf."""
    @overload
    def n(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The number of rows used. n = Rows used. From 0 to inf."""
    @overload
    def n_missing(self, truth: Column, pred: Input | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
    @overload
    def n_missing(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
    @overload
    def sst(self, truth: Column, pred: Input | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
    @overload
    def sst(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
    @overload
    def ssr(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
    @overload
    def ssr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
    @overload
    def sse(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
    @overload
    def sse(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
    @overload
    def cross_term(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
    @overload
    def cross_term(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
    @overload
    def mse(self, truth: Column, pred: Input | None, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
    @overload
    def mse(self, truth: Column, pred: Column, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
    @overload
    def rmse(self, truth: Column, pred: Input | None, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
    @overload
    def rmse(self, truth: Column, pred: Column, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
    @overload
    def r2(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
    @overload
    def r2(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
    @overload
    def within_r2(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
    @overload
    def within_r2(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
    @overload
    def explained_ratio(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
    @overload
    def explained_ratio(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
    @overload
    def adj_r2(self, truth: Column, pred: Input | None, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
    @overload
    def adj_r2(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
    @overload
    def residual_se(self, truth: Column, pred: Input | None, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
    @overload
    def residual_se(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
    @overload
    def aic(self, truth: Column, pred: Input | None, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    @overload
    def aic(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    @overload
    def bic(self, truth: Column, pred: Input | None, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    @overload
    def bic(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    @overload
    def mae(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def mae(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def bias(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
    @overload
    def bias(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
    @overload
    def max_error(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def max_error(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def median_ae(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def median_ae(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
    @overload
    def mape(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
    @overload
    def mape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
    @overload
    def smape(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
    @overload
    def smape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
    @overload
    def wape(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
    @overload
    def wape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
    @overload
    def msle(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
    @overload
    def msle(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
    @overload
    def rmsle(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
    @overload
    def rmsle(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
    @overload
    def nrmse(self, truth: Column, pred: Input | None, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
    @overload
    def nrmse(self, truth: Column, pred: Column, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
    @overload
    def huber(self, truth: Column, pred: Input | None, *, delta: float | Mapping[Any, float] = 1.0, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
    @overload
    def huber(self, truth: Column, pred: Column, *, delta: float | Mapping[Any, float] = 1.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
    @overload
    def pinball(self, truth: Column, pred: Input | None, *, quantile: float | Mapping[Any, float] = 0.5, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
    @overload
    def pinball(self, truth: Column, pred: Column, *, quantile: float | Mapping[Any, float] = 0.5, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
    @overload
    def explained_variance(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
    @overload
    def explained_variance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
    @overload
    def corr(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
    @overload
    def corr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
    @overload
    def squared_corr(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
    @overload
    def squared_corr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
    @overload
    def r2_uncentered(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
    @overload
    def r2_uncentered(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
    @overload
    def ccc(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
    @overload
    def ccc(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
    @overload
    def kge(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
    @overload
    def kge(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
    @overload
    def calibration_slope(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
    @overload
    def calibration_slope(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
    @overload
    def calibration_intercept(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
    @overload
    def calibration_intercept(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
    @overload
    def total_weight(self, truth: Column, pred: Input | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
    @overload
    def total_weight(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
    @overload
    def truth_mean(self, truth: Column, pred: Input | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
    @overload
    def truth_mean(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
    @overload
    def pred_mean(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
    @overload
    def pred_mean(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
    @overload
    def percent_bias(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
    @overload
    def percent_bias(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
    @overload
    def actual_to_expected(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
    @overload
    def actual_to_expected(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
    @overload
    def spearman(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
    @overload
    def spearman(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
    @overload
    def gini(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
    @overload
    def gini(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
    @overload
    def poisson_deviance(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
    @overload
    def poisson_deviance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
    @overload
    def gamma_deviance(self, truth: Column, pred: Input | None, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
    @overload
    def gamma_deviance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
    @overload
    def tweedie_deviance(self, truth: Column, pred: Input | None, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
    @overload
    def tweedie_deviance(self, truth: Column, pred: Column, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
    @overload
    def d2_tweedie(self, truth: Column, pred: Input | None, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
    @overload
    def d2_tweedie(self, truth: Column, pred: Column, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
    @overload
    def n_baseline(self, truth: Column, pred: Input | None, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
    @overload
    def n_baseline(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
    @overload
    def n_scale(self, truth: Column, pred: Input | None, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
    @overload
    def n_scale(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
    @overload
    def skill(self, truth: Column, pred: Input | None, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
    @overload
    def skill(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
    @overload
    def relative_mae(self, truth: Column, pred: Input | None, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
    @overload
    def relative_mae(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
    @overload
    def mase(self, truth: Column, pred: Input | None, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
    @overload
    def mase(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
    @overload
    def rmsse(self, truth: Column, pred: Input | None, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
    @overload
    def rmsse(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
    @overload
    def coverage(self, truth: Column, low: Input | float, high: Input | float, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
    @overload
    def coverage(self, truth: Column, low: Column | float, high: Column | float, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
    @overload
    def interval_width(self, truth: Column, low: Input | float, high: Input | float, *, weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
    @overload
    def interval_width(self, truth: Column, low: Column | float, high: Column | float, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
    @overload
    def interval_score(self, truth: Column, low: Input | float, high: Input | float, *, level: float | Mapping[Any, float], weights: Column | None = None, missing: Missing = 'drop', by: None = None, rows: RowsRule = 'common', model: None = None, on: Columns = None) -> _Score:
        """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""
    @overload
    def interval_score(self, truth: Column, low: Column | float, high: Column | float, *, level: float | Mapping[Any, float], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', model: Column | None = None, on: Columns = None) -> _Scores:
        """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""

class ClusterMetrics(Namespace):
    def n(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The number of rows used. n = Rows used. From 0 to inf."""
    def n_missing(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The number of rows left out for a missing truth, prediction or weight. n_missing = Rows left out for a missing value. From 0 to inf."""
    def sst(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The total sum of squares. sst = Σw(y − ȳ)². From 0 to inf."""
    def ssr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The regression sum of squares. ssr = Σw(ŷ − ȳ)². From 0 to inf."""
    def sse(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The sum of squared errors, or residual sum of squares. sse = Σw(y − ŷ)². From 0 to inf; lower is better."""
    def cross_term(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """What is left of SST after SSR and SSE. cross_term = 2Σw(y − ŷ)(ŷ − ȳ). From -inf to inf."""
    def mse(self, truth: Column, pred: Column, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean squared error. mse = SSE / Σw. From 0 to inf; lower is better."""
    def rmse(self, truth: Column, pred: Column, *, divisor: Literal['weights', 'n'] | Mapping[Any, Literal['weights', 'n']] = 'weights', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The root mean squared error. rmse = √MSE. From 0 to inf; lower is better."""
    def r2(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """R², the coefficient of determination. r2 = 1 − SSE / SST. From -inf to 1; higher is better."""
    def within_r2(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """R² against each segment's own mean. within_r2 = 1 − SSE / the sum of the pooled segments' own SST. From -inf to 1; higher is better."""
    def explained_ratio(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The regression sum of squares as a share of the total. explained_ratio = SSR / SST. From 0 to inf."""
    def adj_r2(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """R² adjusted for the number of predictors. adj_r2 = 1 − (SSE / (n − k − 1)) / (SST / (n − 1)). From -inf to 1; higher is better."""
    def residual_se(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The standard error of the fit. residual_se = √(SSE / (n − k − 1)). From 0 to inf; lower is better."""
    def aic(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """Akaike's information criterion, for normal errors. aic = 2(k + 1) + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    def bic(self, truth: Column, pred: Column, *, n_predictors: int | Mapping[Any, int], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The Bayesian information criterion, for normal errors. bic = (k + 1) log n + n log(2π SSE / n) + n − Σ log w. From -inf to inf; lower is better."""
    def mae(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean absolute error. mae = The mean of |y − ŷ|. From 0 to inf; lower is better."""
    def bias(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean error: positive where the prediction is too high. bias = The mean of ŷ − y. From -inf to inf; nearer 0 is better."""
    def max_error(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The largest absolute error. max_error = The largest |y − ŷ|. From 0 to inf; lower is better."""
    def median_ae(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The median absolute error. median_ae = The median of |y − ŷ|. From 0 to inf; lower is better."""
    def mape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean absolute percentage error, as a fraction. mape = The mean of |y − ŷ| / |y|. From 0 to inf; lower is better."""
    def smape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The symmetric mean absolute percentage error, as a fraction. smape = The mean of 2|y − ŷ| / (|y| + |ŷ|), where 0 for 0 counts as 0. From 0 to 2; lower is better."""
    def wape(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The absolute errors as a share of the absolute truths. wape = Σw|y − ŷ| / Σw|y|. From 0 to inf; lower is better."""
    def msle(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean squared logarithmic error. msle = The mean of (log(1 + y) − log(1 + ŷ))². From 0 to inf; lower is better."""
    def rmsle(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The root mean squared logarithmic error. rmsle = √MSLE. From 0 to inf; lower is better."""
    def nrmse(self, truth: Column, pred: Column, *, normalizer: Literal['mean', 'sd', 'range'] | Mapping[Any, Literal['mean', 'sd', 'range']] = 'mean', weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """RMSE relative to the size of the truth. nrmse = RMSE / |ȳ|. From 0 to inf; lower is better."""
    def huber(self, truth: Column, pred: Column, *, delta: float | Mapping[Any, float] = 1.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The Huber loss: squared for errors up to `delta`, and linear beyond. huber = The mean of e²/2 where e = |y − ŷ| is at most δ, and of δ(e − δ/2) beyond. From 0 to inf; lower is better."""
    def pinball(self, truth: Column, pred: Column, *, quantile: float | Mapping[Any, float] = 0.5, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The loss of a prediction of the given `quantile`. pinball = The mean of q(y − ŷ) where y ≥ ŷ, and of (1 − q)(ŷ − y) elsewhere. From 0 to inf; lower is better."""
    def explained_variance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """R², but forgiving a constant bias. explained_variance = 1 − var(y − ŷ) / var(y). From -inf to 1; higher is better."""
    def corr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """Pearson's correlation. corr = cov(y, ŷ) / (sd(y) sd(ŷ)). From -1 to 1; higher is better."""
    def squared_corr(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The squared correlation, which some libraries call R². squared_corr = corr². From 0 to 1; higher is better."""
    def r2_uncentered(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """R² against a prediction of 0, as for a model without an intercept. r2_uncentered = 1 − SSE / Σwy². From -inf to 1; higher is better."""
    def ccc(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """Lin's concordance correlation: agreement with the line ŷ = y. ccc = 2 cov(y, ŷ) / (var(y) + var(ŷ) + bias²). From -1 to 1; higher is better."""
    def kge(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The Kling-Gupta efficiency. kge = 1 − √((corr − 1)² + (sd(ŷ) / sd(y) − 1)² + (bias / ȳ)²). From -inf to 1; higher is better."""
    def calibration_slope(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The slope of the truth regressed on the prediction. calibration_slope = cov(y, ŷ) / var(ŷ). From -inf to inf; nearer 1 is better."""
    def calibration_intercept(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The intercept of the truth regressed on the prediction. calibration_intercept = ȳ − slope · mean(ŷ). From -inf to inf; nearer 0 is better."""
    def total_weight(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The weight of the rows used, such as their exposure. total_weight = Σw. From 0 to inf."""
    def truth_mean(self, truth: Column, pred: Column | None = None, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean of the truth. truth_mean = ȳ. From -inf to inf."""
    def pred_mean(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean of the prediction. pred_mean = The mean of ŷ. From -inf to inf."""
    def percent_bias(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The bias as a fraction of the truth's mean: positive where the prediction is too high. percent_bias = bias / |ȳ|. From -inf to inf; nearer 0 is better."""
    def actual_to_expected(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The truth's total over the prediction's: above 1 where the prediction is too low. actual_to_expected = Σwy / Σwŷ. From -inf to inf; nearer 1 is better."""
    def spearman(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """Spearman's rank correlation. spearman = corr(rank(y), rank(ŷ)). From -1 to 1; higher is better."""
    def gini(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The normalised Gini coefficient: 1 for a perfect order, and 0 for a constant prediction. gini = cov(y, rank(ŷ)) / cov(y, rank(y)). From -1 to 1; higher is better."""
    def poisson_deviance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean Poisson deviance. poisson_deviance = The mean of 2(y log(y / ŷ) − y + ŷ). From 0 to inf; lower is better."""
    def gamma_deviance(self, truth: Column, pred: Column, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean gamma deviance. gamma_deviance = The mean of 2(log(ŷ / y) + y / ŷ − 1). From 0 to inf; lower is better."""
    def tweedie_deviance(self, truth: Column, pred: Column, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean Tweedie deviance. tweedie_deviance = The mean of 2∫(y − t) t^−power dt, from ŷ to y. From 0 to inf; lower is better."""
    def d2_tweedie(self, truth: Column, pred: Column, *, power: float | Mapping[Any, float] = 0.0, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The share of the Tweedie deviance that is explained. d2_tweedie = 1 − the deviance of ŷ / the deviance of ȳ. From -inf to 1; higher is better."""
    def n_baseline(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The number of rows behind `skill` and `relative_mae`. n_baseline = Rows used that have a baseline. From 0 to inf."""
    def n_scale(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The number of rows behind `mase` and `rmsse`. n_scale = Rows used that have a scale. From 0 to inf."""
    def skill(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """Out-of-sample R²: the share of a baseline's squared error that is removed. skill = 1 − SSE / Σw(y − baseline)². From -inf to 1; higher is better."""
    def relative_mae(self, truth: Column, pred: Column, *, baseline: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The absolute error as a share of a baseline's. relative_mae = Σw|y − ŷ| / Σw|y − baseline|. From 0 to inf; lower is better."""
    def mase(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean absolute scaled error. mase = The mean of |y − ŷ| / scale. From 0 to inf; lower is better."""
    def rmsse(self, truth: Column, pred: Column, *, scale: Column | float, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The root mean squared scaled error. rmsse = The root of the mean of ((y − ŷ) / scale)². From 0 to inf; lower is better."""
    def coverage(self, truth: Column, low: Column | float, high: Column | float, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The share of the truths that lie in their interval, its limits included. coverage = The share of rows with low ≤ y ≤ high. From 0 to 1."""
    def interval_width(self, truth: Column, low: Column | float, high: Column | float, *, weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The mean width of the intervals. interval_width = The mean of high − low. From -inf to inf."""
    def interval_score(self, truth: Column, low: Column | float, high: Column | float, *, level: float | Mapping[Any, float], weights: Column | None = None, missing: Missing = 'drop', by: Columns = None, rows: RowsRule = 'common', split_out: int = 1) -> Any:
        """The interval score, which rewards narrow intervals and penalises each miss by its size. interval_score = The mean of high − low + 2 / (1 − level) · (how far y is outside). From 0 to inf; lower is better."""
