"""NIST's Statistical Reference Datasets, and the number of digits that match certified values."""

import json
import math
from fractions import Fraction

import polars as pl


def iter_nist_datasets(data_directory, family):
    """Yield the name, metadata and rows of each dataset of `family`."""
    nist_directory = data_directory / "nist"
    catalog = json.loads((nist_directory / "certified.json").read_text())
    names = [name for name, metadata in catalog.items() if metadata["family"] == family]
    assert names
    for name in names:
        rows = pl.read_csv(nist_directory / catalog[name]["csv"], infer_schema_length=None)
        yield name, catalog[name], rows


def add_power_columns(metadata, data):
    """Return a linear dataset with a column for each predictor, and the predictors' names."""
    degree = metadata["model"]["degree"]
    if not degree:
        return data.cast(pl.Float64), metadata["model"]["predictors"]
    powers = {f"x{k}": [float(Fraction(x) ** k) for x in data["x"]] for k in range(1, degree + 1)}
    return pl.DataFrame({"y": data["y"].cast(pl.Float64), **powers}), list(powers)


def count_correct_digits(actual, certified):
    """Return the minimum log relative error, or log absolute error for a certified value of 0."""
    max_error = 1e-15
    for value, certified_text in zip(actual, certified, strict=True):
        if value is None or math.isnan(value):
            return 0
        expected = float(certified_text)
        if value != expected:
            max_error = max(max_error, abs(value - expected) / (abs(expected) or 1))
    return max(0, -math.log10(max_error))
