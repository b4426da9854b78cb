"""Every public callable documents its parameters and its result, and has an example."""

import importlib
import importlib.util
import inspect
import re

import pytest

import fitexpr as fx
from fitexpr.api.columns import ExprFit, SeriesFit, SeriesGroupByFit
from fitexpr.api.frames import FrameFit
from fitexpr.api.visual import Plots
from fitexpr.dask import DaskFit
from fitexpr.report.page import Report

# Engines implement this method. Users cannot construct its argument.
WITHOUT_EXAMPLE = {"Moments.reduce"}


def list_public_functions():
    """Return each public function and method by a readable name."""
    exported = {f"fx.{name}": getattr(fx, name) for name in fx.__all__}
    if importlib.util.find_spec("pyspark"):
        spark = importlib.import_module("fitexpr.spark")
        exported |= {f"spark.{name}": getattr(spark, name) for name in spark.__all__}
    functions = {name: value for name, value in exported.items() if inspect.isfunction(value)}
    classes = [value for value in exported.values() if inspect.isclass(value)]
    for cls in [*classes, FrameFit, Plots, ExprFit, SeriesFit, SeriesGroupByFit, DaskFit, Report]:
        for name, method in inspect.getmembers(cls, inspect.isroutine):
            if not name.startswith("_"):
                functions[f"{cls.__name__}.{name}"] = method
    return functions


def get_section(function, title):
    """Return the body of the docstring section `title`, or an empty string."""
    match = re.search(rf"^{title}:\n((?: {{4}}.*\n?|\n)+)", inspect.getdoc(function) or "", re.M)
    return match[1] if match else ""


@pytest.fixture(scope="module")
def public_functions():
    functions = list_public_functions()
    assert {"fx.r2", "FrameFit.summary", "State.filter", "DaskFit.mae"} <= functions.keys()
    return functions


def test_args_section_lists_exactly_the_parameters(public_functions):
    mismatches = {}
    for name, function in public_functions.items():
        expected = set(inspect.signature(function).parameters) - {"self"}
        documented = set(re.findall(r"^ {4}\**(\w+): ", get_section(function, "Args"), re.M))
        if documented != expected:
            mismatches[name] = sorted(documented ^ expected)
    assert mismatches == {}


def test_result_is_documented_unless_none(public_functions):
    undocumented = [
        name
        for name, function in public_functions.items()
        if inspect.signature(function).return_annotation not in (None, "None")
        and not get_section(function, "Returns")
    ]
    assert undocumented == []


def test_examples_section_has_code(public_functions):
    without_example = {
        name
        for name, function in public_functions.items()
        if ">>>" not in get_section(function, "Examples")
    }
    assert without_example == WITHOUT_EXAMPLE
