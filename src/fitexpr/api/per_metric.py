"""A plain function for each built-in metric, and a method on each type of namespace.

Editors and type checkers read `per_metric.pyi` instead, which `make stubs` generates from these.
"""

from typing import Generic, TypeVar

from fitexpr.api.functions import compute_metric
from fitexpr.api.namespace import (
    Namespace,
    build_public_metric_callable,
    list_metric_parameters_after_truth,
    make_keyword_parameter,
    make_positional_parameter,
)
from fitexpr.metric_definitions.registry import BUILT_IN_METRICS, get_metric

__all__ = list(BUILT_IN_METRICS)

Score = TypeVar("Score")
Scores = TypeVar("Scores")


class ColumnMetrics(Namespace, Generic[Score]):
    """The metric methods of a column that is the truth."""


class FrameMetrics(Namespace, Generic[Score, Scores]):
    """The metric methods of a frame. They return one `Score`, or `Scores` by segment or model."""


class ClusterMetrics(Namespace):
    """The metric methods of a distributed frame."""


def _forward_to_compute_metric(metric_name, /, self, **arguments):
    """Forward a metric method to `_compute_metric`, which each concrete namespace defines."""
    return self._compute_metric(metric_name, **arguments)


def _build_public_metric_function(metric):
    truth = make_positional_parameter("truth", "Input")
    parameters = [truth, *list_metric_parameters_after_truth(metric, "Input")]
    value = "An integer" if metric.is_count else "A float (NaN if undefined)"
    returns_doc = f"{value}, or a polars aggregate if `truth` is a name or an expression."
    return build_public_metric_callable(metric, parameters, returns_doc, compute_metric)


def _add_metric_method_to_namespaces(metric):
    """Add `metric` as a method to each of the three base classes."""

    def add_method(namespace, parameters, returns_doc):
        parameters = [make_positional_parameter("self"), *parameters]
        method = build_public_metric_callable(
            metric, parameters, returns_doc, _forward_to_compute_metric
        )
        setattr(namespace, metric.name, method)

    frame_parameters = [
        make_positional_parameter("truth", "Column"),
        *list_metric_parameters_after_truth(metric, "Column"),
        make_keyword_parameter("by", "Columns", None),
        make_keyword_parameter("rows", "RowsRule", "common"),
    ]
    long_data_parameters = [
        make_keyword_parameter("model", "Column | None", None),
        make_keyword_parameter("on", "Columns", None),
    ]
    add_method(
        ColumnMetrics,
        list_metric_parameters_after_truth(metric, "Input"),
        "A number for a Series, a Series for a grouped Series, or an aggregate for an expression.",
    )
    add_method(
        FrameMetrics,
        [*frame_parameters, *long_data_parameters],
        "A number, or a pandas Series or polars frame by segment and model. Lazy data stays lazy.",
    )
    add_method(
        ClusterMetrics,
        [*frame_parameters, make_keyword_parameter("split_out", "int", 1)],
        "A lazy Dask collection that computes to the result of the pandas method.",
    )


for _metric in map(get_metric, BUILT_IN_METRICS):
    globals()[_metric.name] = _build_public_metric_function(_metric)
    _add_metric_method_to_namespaces(_metric)
