"""Digits of agreement with NIST's linear sets: the minimum and the median, over the sets."""

import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import polars_ols  # noqa: F401
import statsmodels.api as sm
from timing import print_header, print_row

import fitexpr  # noqa: F401

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from support.nist import add_power_columns, count_correct_digits, iter_nist_datasets  # noqa: E402


def fit_with_fitexpr(data, names, intercept):
    return data.fit.ols("y", names, intercept=intercept).coefficients()["estimate", "std_error"]


def fit_with_statsmodels(data, names, intercept):
    x = data[names].to_numpy()
    fit = sm.OLS(data["y"].to_numpy(), sm.add_constant(x) if intercept else x).fit()
    return fit.params, fit.bse


def move_intercept_first(columns, intercept):
    return [[values[-1], *values[:-1]] if intercept else values for values in map(list, columns)]


def fit_with_polars_ds(data, names, intercept):
    report = polars_ds.lin_reg_report(*names, target="y", add_bias=intercept)
    table = data.select(report).to_series().struct.unnest()
    return move_intercept_first(table["beta", "std_err"], intercept)


def fit_with_polars_ols(data, names, intercept):
    statistics = pl.col("y").least_squares.ols(*names, add_intercept=intercept, mode="statistics")
    row = data.select(statistics).item()
    return move_intercept_first([row["coefficients"], row["standard_errors"]], intercept)


def count_fit_digits(fit, metadata, data):
    """Return the minimum correct digits of the coefficients and of their standard errors."""
    try:
        estimates = fit(*add_power_columns(metadata, data), metadata["model"]["intercept"])
    except pl.exceptions.PolarsError:
        return 0, 0
    return tuple(
        map(
            count_correct_digits,
            estimates,
            (metadata["certified"]["coefs"], metadata["certified"]["coef_sds"]),
        )
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data_directory = Path(sys.argv[1]) if sys.argv[1:] else ROOT.parent / "shared" / "data"
    sets = list(iter_nist_datasets(data_directory, "linear"))
    fits = {
        "fitexpr": fit_with_fitexpr,
        "statsmodels": fit_with_statsmodels,
        "polars-ds": fit_with_polars_ds,
        "polars-ols": fit_with_polars_ols,
    }
    attainable = [
        metadata.get("attainable_digits_float64_powers", metadata["attainable_digits"])
        for _, metadata, _ in sets
    ]
    digit_counts = {
        "exact arithmetic": [(entry["coefs_min"], entry["coef_sds_min"]) for entry in attainable]
    }
    digit_counts |= {
        name: [count_fit_digits(fit, metadata, data) for _, metadata, data in sets]
        for name, fit in fits.items()
    }
    print_header("digits; worst set / median set", *digit_counts)
    for index, label in enumerate(("coefficients", "standard errors")):
        quantiles = (
            np.quantile(np.array(entry)[:, index], [0, 0.5]) for entry in digit_counts.values()
        )
        print_row(label, *([f"{value:.1f}" for value in entry] for entry in quantiles))
