"""The registry of metrics: the built-in ones, and those that users add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from inspect import Parameter, Signature, isroutine, signature
from math import inf
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from fitexpr.core.inputs import PRIMARY_ROLES
from fitexpr.core.validation import (
    check_choice,
    check_finite_number,
    format_unknown_name_message,
    is_number,
)
from fitexpr.metric_definitions.elementwise import Values
from fitexpr.metric_definitions.moments import Moments
from fitexpr.metric_definitions.terms import Loss, infer_loss_inputs

Direction: TypeAlias = Literal["lower", "higher", "zero", "one"] | None
"""Which values are better: lower, higher, nearer to zero, nearer to one, or neither."""

PredRequirement: TypeAlias = Literal["required", "optional", "none"]

Formula = TypeVar("Formula", bound=Callable[..., Values])

BUILT_IN_METRICS = """
    n n_missing sst ssr sse cross_term mse rmse r2 within_r2 explained_ratio adj_r2 residual_se
    mae bias max_error median_ae mape smape wape msle rmsle nrmse huber pinball
    total_weight truth_mean pred_mean percent_bias actual_to_expected
    explained_variance corr squared_corr r2_uncentered ccc kge
    calibration_slope calibration_intercept
    spearman gini
    poisson_deviance gamma_deviance tweedie_deviance d2_tweedie
    n_baseline n_scale skill relative_mae mase rmsse
    coverage interval_width interval_score
    aic bic
""".split()
"""The names of the built-in metrics, in the order in which they are listed."""


@dataclass(frozen=True, eq=False)
class Metric:
    """The definition of a metric.

    Attributes:
        name: The name in `metrics=` and in results.
        formula: Returns a value for each segment from `Moments`. Its other parameters are options.
        definition: The formula as text, in the notation of the docs.
        better: Which values are better: "lower", "higher", "zero", "one" or None.
        bounds: The minimum and the maximum of the metric.
        is_count: Whether it is an integer, which is always defined.
        auxiliary_inputs: The auxiliary columns that it reads, such as `baseline`.
        pred: Whether it takes a prediction. With "none", `auxiliary_inputs` are positional.
        is_built_in: Whether fitexpr defines it.
        power_of: Another metric and an exponent, if this metric and its confidence limits are
            that power of the other's.
    """

    name: str
    formula: Callable[..., Values]
    definition: str
    better: Direction
    bounds: tuple[float, float] = (0, inf)
    is_count: bool = False
    auxiliary_inputs: Sequence[str] = ()
    pred: PredRequirement = "required"
    is_built_in: bool = True
    power_of: tuple[str, float] | None = None

    @property
    def range_description(self) -> str:
        """The range and the direction as a sentence."""
        value_range = "From {:g} to {:g}".format(*self.bounds)
        if self.better is None:
            return f"{value_range}."
        direction = {"zero": "nearer 0", "one": "nearer 1"}.get(self.better, self.better)
        return f"{value_range}; {direction} is better."

    @cached_property
    def options(self) -> dict[str, Parameter]:
        """The parameters of `formula` after the moments, by name."""
        return dict(list(signature(self.formula).parameters.items())[1:])


class MetricList(dict[str, Metric]):
    """Metrics by name. The `repr` has one line for each."""

    def __repr__(self) -> str:
        name_width = max(map(len, self))
        return "\n".join(
            f"{metric.name:{name_width}}  {metric.definition}. {metric.range_description}"
            for metric in self.values()
        )


METRICS: dict[str, Metric] = {}
"""All metrics by name, in no particular order. `metrics()` lists them in order."""


def metrics() -> MetricList:
    """List the built-in metrics, followed by the custom ones.

    Returns:
        A dict from each name to an object with the metric's `definition`, its `bounds`, and which
        values are `better`. It prints as a table.

    Examples:
        >>> r2 = fx.metrics()["r2"]
        >>> r2.definition, r2.bounds, r2.better
        ('1 − SSE / SST', (-inf, 1), 'higher')
    """
    built_in = {name: METRICS[name] for name in BUILT_IN_METRICS}
    return MetricList(built_in | METRICS)


def get_metric(name: str) -> Metric:
    """Return the metric called `name`, or raise an error that suggests a similar name."""
    if not isinstance(name, str):
        raise TypeError(
            f"a metric is given by its name, such as 'rmse', or by fx.metric, not as {name!r}"
        )
    if name not in METRICS:
        raise ValueError(format_unknown_name_message("metric", name, metrics()))
    return METRICS[name]


def orient_lower_is_better(values: Values, better: Direction) -> Values:
    """Transform the `values` of a metric with the direction `better`, so that lower is better."""
    if better == "higher":
        return -values
    if better == "zero":
        return abs(values)
    if better == "one":
        return abs(values - 1)
    return values


def define_metric(
    definition: str,
    *,
    better: Direction,
    bounds: tuple[float, float] = (0, inf),
    is_count: bool = False,
    auxiliary_inputs: Sequence[str] = (),
    pred: PredRequirement = "required",
    power_of: tuple[str, float] | None = None,
) -> Callable[[Formula], Formula]:
    """Return a decorator that registers a built-in formula under its function name.

    The arguments are the attributes of `Metric`. The name must also be in `BUILT_IN_METRICS`. The
    public function and methods get the formula's options and its docstring, whose `Args` section
    needs to document only what is specific to the metric.
    """

    def register_formula(formula: Formula) -> Formula:
        METRICS[formula.__name__] = Metric(
            name=formula.__name__,
            formula=formula,
            definition=definition,
            better=better,
            bounds=bounds,
            is_count=is_count,
            auxiliary_inputs=auxiliary_inputs,
            pred=pred,
            power_of=power_of,
        )
        return formula

    return register_formula


def register_metric(
    name: str,
    *,
    loss: Loss | None = None,
    formula: Callable[..., Any] | None = None,
    better: Direction = "lower",
    bounds: tuple[float, float] = (-inf, inf),
) -> None:
    """Add a custom metric for `summary` and every other call that takes `metrics=`.

    Pass either `loss` or `formula`. Both are functions of numpy arrays, where NaN means undefined.

    Args:
        name: The metric's name. Registering a custom metric's name again replaces that metric.
        loss: `loss(truth, pred)` returns a value for each row, from that row alone, and the metric
            is their weighted mean. Later parameters are auxiliary columns, such as `price`, which
            a call or `fx.metric` names. Those whose default is a number are options.
        formula: `formula(m)` returns a value for each segment, from `fx.Moments`. Its keyword
            parameters are options.
        better: "lower", "higher", "zero" (nearer 0), "one" (nearer 1) or None.
        bounds: The minimum and the maximum of the metric.

    Examples:
        >>> fx.register_metric("hits", loss=lambda y, pred: abs(y - pred) < 0.5, better="higher")
        >>> fx.summary([1, 2, 3, 4], [1, 2, 3, 5], metrics=["hits", "mae"])
        {'hits': 0.75, 'mae': 0.25}
    """
    check_choice("better", better, ("lower", "higher", "zero", "one", None))
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be a non-empty string, got {name!r}")
    is_number_pair = np.shape(bounds) == (2,) and all(map(is_number, bounds))
    if not (is_number_pair and bounds[0] < bounds[1]):
        raise ValueError(f"`bounds` must be (minimum, maximum) in that order, got {bounds!r}")
    if name in BUILT_IN_METRICS:
        raise ValueError(f"{name!r} is a built-in metric: choose another `name`")
    function = loss or formula
    if not callable(function) or (loss and formula):
        raise TypeError(
            f"give a function as either loss= or formula=, got loss={loss!r}, formula={formula!r}"
        )
    # The docstring of a `partial` or another callable object describes its class.
    docstring = function.__doc__ if isroutine(function) else None
    definition = (docstring or "Registered by the user").split("\n")[0].rstrip(".")
    auxiliary_inputs: list[str] = []
    if formula is None:
        loss = _wrap_ufunc(function) if isinstance(function, np.ufunc) else function
        auxiliary_inputs = [role for role in infer_loss_inputs(loss) if role not in PRIMARY_ROLES]
        formula = _build_mean_formula(loss, name)
    METRICS[name] = Metric(
        name,
        formula,
        definition,
        better,
        bounds,
        auxiliary_inputs=auxiliary_inputs,
        is_built_in=False,
    )


def _wrap_ufunc(ufunc: np.ufunc) -> Loss:
    """Return a binary `ufunc` as a loss with a signature, which ufuncs lack in older numpy."""
    if ufunc.nin != 2:
        raise TypeError(f"`loss` takes the truth and the prediction, unlike {ufunc.__name__}")
    return lambda truth, pred: ufunc(truth, pred)  # noqa: PLW0108


def _build_mean_formula(loss: Loss, metric_name: str) -> Callable[..., Values]:
    """Return a formula for the weighted mean of `loss`, with the options of `loss`."""
    defaults = {
        name: parameter.default
        for name, parameter in signature(loss).parameters.items()
        if is_number(parameter.default)
    }

    @wraps(loss)
    def call_loss(*columns: Values, **options: float) -> Values:
        # A term holds its options as floats, but `loss` may need integers.
        for name, value in options.items():
            if type(defaults[name]) is int and value == int(value):
                options[name] = int(value)
        return loss(*columns, **options)

    # These two attributes identify the loss in stored states.
    call_loss.__name__ = metric_name
    call_loss.__module__ = "user"

    def compute_mean(m: Moments, /, **options: Any) -> Values:
        # An option at its default value must not change the term's name.
        changed_options = {
            name: value
            for name, value in options.items()
            if check_finite_number(name, value) != defaults[name]
        }
        return m.mean(call_loss, **changed_options)

    parameters = [Parameter("_moments", Parameter.POSITIONAL_ONLY)]
    for name, default in defaults.items():
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    compute_mean.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return compute_mean
