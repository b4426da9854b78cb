"""Write the stub of the functions and methods that are made from the metrics' formulas."""

import inspect
from pathlib import Path
from textwrap import indent

from fitexpr.api import per_metric

PATH = Path(__file__).parents[1] / "src" / "fitexpr" / "api" / "per_metric.pyi"
HEAD = """\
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
"""


class Text(str):
    """An annotation that prints without quotes."""

    __repr__ = str.__str__


def definition(call, returns, *, is_overload=False, **changes):
    """`changes` gives some parameters other annotations. The docstring is the first two parts."""
    parameters = [
        p
        if p.annotation is p.empty
        else p.replace(annotation=Text(changes.get(p.name, p.annotation)))
        for p in inspect.signature(call).parameters.values()
    ]
    signature = inspect.Signature(parameters, return_annotation=Text(returns))
    doc = " ".join(call.__doc__.split("\n\n")[:2])
    return "@overload\n" * is_overload + f'def {call.__name__}{signature}:\n    """{doc}"""'


def function(name):
    """Names give an expression, and data a number."""
    call = getattr(per_metric, name)
    yield definition(call, "pl.Expr", is_overload=True, truth="str | pl.Expr")
    yield definition(call, "float", is_overload=True, truth="Data")


def frame_method(call):
    """One model overall gives a number where the host has such a thing."""
    one = {"pred": "Input | None", "by": "None", "model": "None"}
    one |= dict.fromkeys(("low", "high"), "Input | float")
    yield definition(call, "_Score", is_overload=True, **one)
    yield definition(call, "_Scores", is_overload=True)


def stub():
    """The stub's text."""
    names = per_metric.__all__
    parts = [HEAD, f"__all__ = {names}\n", *(text for name in names for text in function(name))]
    for name, bases, method in [
        ("ColumnMetrics", "Namespace, Generic[_Score]", lambda call: [definition(call, "_Score")]),
        ("FrameMetrics", "Namespace, Generic[_Score, _Scores]", frame_method),
        ("ClusterMetrics", "Namespace", lambda call: [definition(call, "Any")]),
    ]:
        calls = [getattr(getattr(per_metric, name), metric) for metric in names]
        parts.append(f"\nclass {name}({bases}):")
        parts += (indent(text, "    ") for call in calls for text in method(call))
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(stub(), "utf-8")
