"""The base class of the `.fit` namespaces, and the wrapper that makes a metric a public callable.

The wrapper's signature and docstring are generated from the metric's formula. The parameters that
several metrics share are documented here, once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, cleandoc
from typing import TYPE_CHECKING, Any

from fitexpr.core.validation import format_unknown_name_message
from fitexpr.metric_definitions.registry import METRICS, Metric

SHARED_PARAMETER_DOCS = {
    "truth": "y, the observed values: an array, a Series, a column name or an expression.",
    "pred": "ŷ, the predicted values. A frame's method also takes a list or a mapping, with a\n"
    "column for each model.",
    "baseline": "The prediction to compare with: a column or a number. A row without one is\n"
    "skipped.",
    "low": "The lower limit of each row's interval: a column or a number.",
    "high": "The upper limit of each row's interval: a column or a number.",
    "weights": "w, the weight of each row: finite and not negative. The default is 1.",
    "missing": '"drop" skips a row with a missing value; "propagate" makes its segment undefined.',
    "by": "The keys that define the segments.",
    "rows": '"common" scores several models on the cases that all of them predict; "each" scores\n'
    "each model on all of its cases.",
    "model": "In long data, the column that names each row's model.",
    "on": "In long data, the columns that identify a case.",
    "split_out": "The number of partitions of the result.",
}
OPTIONAL_PRED_DOC = "ŷ, the predicted values. If passed, a row without one is skipped."


class Namespace:
    """A `.fit` namespace. It prints its methods, and suggests one for a misspelled name."""

    _has_metrics = True

    def __repr__(self) -> str:
        names = _list_public_members(self)
        if self._has_metrics:
            names = [name for name in names if name not in METRICS]
            names.append("and each of fx.metrics(), such as r2, rmse and mae")
        return f"<fitexpr: {', '.join(names)}>"

    if not TYPE_CHECKING:  # With `__getattr__`, a type checker would accept every name.

        def __getattr__(self, name):
            raise AttributeError(
                format_unknown_name_message("method", name, _list_public_members(self))
            )


def _list_public_members(namespace: Namespace) -> list[str]:
    return [name for name in dir(type(namespace)) if not name.startswith("_")]


def make_positional_parameter(
    name: str, annotation: Any = Parameter.empty, default: Any = Parameter.empty
) -> Parameter:
    """Return a parameter that can be passed by position or by keyword."""
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


def make_keyword_parameter(name: str, annotation: str, default: Any = Parameter.empty) -> Parameter:
    """Return a keyword-only parameter."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def list_metric_parameters_after_truth(metric: Metric, column_type: str) -> list[Parameter]:
    """Return the parameters of `metric` that follow `truth`. `column_type` annotates columns."""
    parameters = []
    if metric.pred == "required":
        parameters.append(make_positional_parameter("pred", column_type))
    elif metric.pred == "optional":
        parameters.append(make_positional_parameter("pred", f"{column_type} | None", None))
    make_auxiliary = make_positional_parameter if metric.pred == "none" else make_keyword_parameter
    for name in metric.auxiliary_inputs:
        parameters.append(make_auxiliary(name, f"{column_type} | float"))
    for option in metric.options.values():  # Each takes one value, or a mapping by model.
        annotation = f"{option.annotation} | Mapping[Any, {option.annotation}]"
        parameters.append(option.replace(annotation=annotation))
    parameters.append(make_keyword_parameter("weights", f"{column_type} | None", None))
    parameters.append(make_keyword_parameter("missing", "Missing", "drop"))
    return parameters


def build_public_metric_callable(
    metric: Metric,
    parameters: Sequence[Parameter],
    returns_doc: str,
    implementation: Callable[..., Any],
) -> Callable[..., Any]:
    """Return the public function or method of `metric`.

    Args:
        metric: The metric, which supplies the name and most of the docstring.
        parameters: The parameters of the wrapper.
        returns_doc: The text of the docstring's `Returns` section.
        implementation: Called as `implementation(metric.name, **arguments)`.
    """
    name = metric.name
    signature = Signature(parameters)
    parameter_names = list(signature.parameters)
    # `Signature.bind` takes longer than a small call, so each way of calling is validated once.
    valid_call_shapes: set[tuple[object, ...]] = set()

    def call_metric(*args: Any, **kwargs: Any) -> Any:
        call_shape = (len(args), *kwargs)
        if call_shape not in valid_call_shapes:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                usage = name + _format_parameters(parameters)
                raise TypeError(f"{name}(): {error}; the call is {usage}") from None
            valid_call_shapes.add(call_shape)
        kwargs.update(zip(parameter_names, args, strict=False))
        return implementation(name, **kwargs)

    call_metric.__name__ = call_metric.__qualname__ = name
    call_metric.__module__ = "fitexpr"
    call_metric.__doc__ = _build_docstring(metric, parameter_names, returns_doc)
    call_metric.__signature__ = signature  # type: ignore[attr-defined]
    return call_metric


def _format_parameters(parameters: Sequence[Parameter]) -> str:
    """Return `parameters` as a caller writes them: without annotations or `self`."""
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(Signature(plain))


def _build_docstring(metric: Metric, parameter_names: Sequence[str], returns_doc: str) -> str:
    """Return the formula's docstring with its definition, range, full `Args` and `Returns`."""
    formula_doc = cleandoc(metric.formula.__doc__ or "")
    introduction, *sections = re.split(r"\n\n(?=\w+:\n)", formula_doc)
    summary, *description = introduction.split("\n\n")
    facts = f"`{metric.name}` = {metric.definition}. {metric.range_description}"

    parameter_docs = dict(SHARED_PARAMETER_DOCS)
    if metric.pred == "optional":
        parameter_docs["pred"] = OPTIONAL_PRED_DOC
    if sections and sections[0].startswith("Args:"):
        # An entry is indented by 4 spaces, and its continuation lines by 8.
        parameter_docs.update(re.findall(r"\n {4}(\w+): (.*(?:\n {8}.*)*)", sections.pop(0)))
    args_section = "Args:"
    for name in parameter_names:
        if name in parameter_docs:
            args_section += f"\n    {name}: " + re.sub(r"\n *", "\n        ", parameter_docs[name])
    returns_section = f"Returns:\n    {returns_doc}"
    return "\n\n".join([summary, facts, *description, args_section, returns_section, *sections])
