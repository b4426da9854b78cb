"""The `.fit` namespaces of expressions, Series and grouped Series, which act as the truth."""

from __future__ import annotations

from math import isnan
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import polars as pl

from fitexpr.aggregation.operations import MetricAggregation
from fitexpr.api.functions import Input, compute_metric, compute_summary
from fitexpr.api.per_metric import ColumnMetrics
from fitexpr.backends.pandas.compat import get_groupby_data
from fitexpr.backends.pandas.frame import PandasGroupBySource, to_pandas_frame
from fitexpr.backends.polars.expressions import OlsExpressionBuilder, Predictors
from fitexpr.backends.polars.frame import to_polars_frame
from fitexpr.core.arguments import expand_predictions
from fitexpr.core.columns import to_column_list
from fitexpr.core.tables import ResultTable
from fitexpr.metric_definitions.resolution import MetricsArgument, ResolvedMetrics, resolve_metrics
from fitexpr.regression.covariance import CovarianceSpec, ErrorKind
from fitexpr.runtime.aliases import Missing

Score = TypeVar("Score")
Summary = TypeVar("Summary")


class ColumnFit(ColumnMetrics[Score], Generic[Score, Summary]):
    """The base class of the namespaces whose data is the truth."""

    def __init__(self, truth: Any) -> None:
        self._truth = truth

    def _compute_metric(self, name: str, /, **arguments: Any) -> Any:
        return compute_metric(name, self._truth, **arguments)

    def summary(
        self,
        pred: Input | None = None,
        *,
        metrics: MetricsArgument = None,
        weights: Input | None = None,
        missing: Missing = "drop",
        prefix: str = "",
        **options: Any,
    ) -> Summary:
        """Compute several metrics in one pass, with this column as the truth.

        Args:
            pred: The predicted values. It is optional if no metric reads it.
            metrics: Names from `fx.metrics()`, or results of `fx.metric`. The default is that of
                `fx.summary`.
            weights: The weight of each row: finite and not negative.
            missing: "drop" skips a row with a missing value; "propagate" makes the result
                undefined.
            prefix: A string to put before every metric's name.
            **options: The metrics' options and auxiliary columns, such as `divisor` or `scale`.

        Returns:
            For an expression, an aggregate of type struct. For a Series, a frame of one row. For a
            grouped Series, a frame with one row for each group.

        Examples:
            >>> df = pl.DataFrame({"y": [1, 2, 3, 4], "pred": [1, 2, 3, 5]})
            >>> df.select(pl.col("y").fit.summary("pred", metrics=["n", "r2"])).item()
            {'n': 4, 'r2': 0.8}
            >>> df["y"].fit.summary(df["pred"], metrics=["n", "r2"]).row(0)
            (4, 0.8)
        """
        resolved = resolve_metrics(metrics, missing, options)
        result: Summary = self._summarize(resolved, pred, weights, prefix)
        return result

    def _summarize(self, resolved: ResolvedMetrics, pred: Any, weights: Any, prefix: str) -> Any:
        return compute_summary(resolved, self._truth, pred, weights, prefix)


class ExprFit(ColumnFit[pl.Expr, pl.Expr]):
    """Metrics and least squares with this polars expression as the truth.

    Each metric is an aggregate, for `select`, `agg`, `over`, `group_by_dynamic` and `rolling`.
    """

    def ols(
        self,
        *predictors: Predictors,
        weights: str | pl.Expr | None = None,
        intercept: bool = True,
        missing: Missing = "drop",
        errors: ErrorKind = "classical",
        cluster: Predictors | None = None,
        order: str | pl.Expr | None = None,
        lags: int | None = None,
    ) -> pl.Expr:
        """Fit least squares with this expression as the response.

        Args:
            *predictors: Numeric columns, as names or expressions.
            weights: The weight of each row: finite and not negative.
            intercept: Whether to fit an intercept.
            missing: "drop" skips a row with a missing value; "propagate" makes its group undefined.
            errors: The standard errors: "classical", "HC1", "HC3", "cluster" or "HAC", as in
                `Model.coefficients`.
            cluster: For "cluster", one or two columns whose equal values mark correlated rows.
            order: For "HAC", the column that orders the rows.
            lags: For "HAC", the maximum lag of the autocorrelation.

        Returns:
            An aggregate of type struct, with `coefficients`, `std_errors` and the columns of
            `Model.summary`.

        Examples:
            >>> df = pl.DataFrame({"x": [1, 2, 3, 4, 5], "y": [101, 103, 102, 105, 104]})
            >>> fit = df.select(pl.col("y").fit.ols("x")).item()
            >>> fit["coefficients"], fit["r2"]
            ({'intercept': 100.6, 'x': 0.8}, 0.64)
        """
        builder = OlsExpressionBuilder(self._truth, predictors, weights, intercept, missing)
        covariance_spec = CovarianceSpec(errors, to_column_list(cluster), order, lags)
        return builder.build_struct_aggregate(covariance_spec)

    def residuals(
        self,
        *predictors: Predictors,
        weights: str | pl.Expr | None = None,
        intercept: bool = True,
        missing: Missing = "drop",
    ) -> pl.Expr:
        """Compute each row's residual from least squares with this expression as the response.

        Args:
            *predictors: Names or expressions. String and categorical columns are factors.
            weights: The weight of each row: finite and not negative.
            intercept: Whether to fit an intercept.
            missing: "drop" skips a row with a missing value; "propagate" makes its group undefined.

        Returns:
            An expression named "residual" with a value for each row. Use `over` to fit each group.

        Examples:
            >>> df = pl.DataFrame({"g": list("aaabb"), "x": [0, 1, 2, 0, 0], "y": [0, 3, 0, 1, 5]})
            >>> df.select(pl.col("y").fit.residuals("x").over("g"))["residual"].to_list()
            [-1.0, 2.0, -1.0, -2.0, 2.0]
        """
        builder = OlsExpressionBuilder(self._truth, predictors, weights, intercept, missing)
        return builder.build_fitted_or_residual_expression("residual")

    def fitted(
        self,
        *predictors: Predictors,
        weights: str | pl.Expr | None = None,
        intercept: bool = True,
        missing: Missing = "drop",
    ) -> pl.Expr:
        """Compute each row's fitted value from least squares with this expression as the response.

        Args:
            *predictors: Names or expressions. String and categorical columns are factors.
            weights: The weight of each row: finite and not negative.
            intercept: Whether to fit an intercept.
            missing: "drop" skips a row with a missing value; "propagate" makes its group undefined.

        Returns:
            An expression named "fitted" with a value for each row. Use `over` to fit each group.

        Examples:
            >>> df = pl.DataFrame({"g": list("aaabb"), "x": [0, 1, 2, 0, 0], "y": [0, 3, 0, 1, 5]})
            >>> df.select(pl.col("y").fit.fitted("x").over("g"))["fitted"].to_list()
            [1.0, 1.0, 1.0, 3.0, 3.0]
        """
        builder = OlsExpressionBuilder(self._truth, predictors, weights, intercept, missing)
        return builder.build_fitted_or_residual_expression("fitted")


class SeriesFit(ColumnFit[Score, Summary]):
    """Metrics with this pandas or polars Series as the truth."""

    def _compute_metric(self, name: str, /, **arguments: Any) -> Any:
        value: Any = compute_metric(name, self._truth, **arguments)
        return None if isnan(value) and isinstance(self._truth, pl.Series) else value

    def _summarize(self, resolved: ResolvedMetrics, pred: Any, weights: Any, prefix: str) -> Any:
        values = super()._summarize(resolved, pred, weights, prefix)
        table = ResultTable([], {name: np.array([value]) for name, value in values.items()})
        if isinstance(self._truth, pl.Series):
            return to_polars_frame(table)
        return to_pandas_frame(table)


class SeriesGroupByFit(ColumnFit["pd.Series[float]", pd.DataFrame]):
    """Metrics with this grouped pandas Series as the truth. Other Series are aligned by label."""

    def __init__(self, grouped: Any) -> None:
        super().__init__(get_groupby_data(grouped))
        self._source = PandasGroupBySource(grouped)

    def _compute_metric(
        self,
        name: str,
        /,
        pred: Any = None,
        weights: Any = None,
        missing: Missing = "drop",
        **options: Any,
    ) -> Any:
        resolved = resolve_metrics(name, missing, options)
        return self._source.run_single_metric(self._build_aggregation(resolved, pred, weights))

    def _summarize(self, resolved: ResolvedMetrics, pred: Any, weights: Any, prefix: str) -> Any:
        table = self._source.compute_table(self._build_aggregation(resolved, pred, weights))
        columns = {prefix + name: values for name, values in table.columns.items()}
        return self._source.to_frame(ResultTable(table.keys, columns))

    def _build_aggregation(
        self, resolved: ResolvedMetrics, pred: Any, weights: Any
    ) -> MetricAggregation:
        pred = expand_predictions(self._source, pred)
        resolved = resolved.select_model_of_prediction(pred).bind_scale_table_keys((), self._source)
        return MetricAggregation(
            resolved.request, resolved.collect_inputs(self._truth, pred, weights)
        )
