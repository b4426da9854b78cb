"""Write the `precision_*` fixtures: run this file on the release that wrote model format 1.

That release withheld fits by absolute thresholds. Each model's tables are saved next to it.
"""

from pathlib import Path

import numpy as np
import polars as pl

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "models"
FORMULAS = {"plain": "y ~ x + z", "origin": "y ~ 0 + x + z", "absorbed": "y ~ x + z | a + b"}


def generate_precision_cases():
    x, z, noise = np.random.default_rng(0).normal(size=(3, 30))
    index = np.arange(30)
    base = {"x": x, "z": z, "y": 2 * x - z + noise, "a": index % 3, "b": index % 4}

    def replace_first(values, first):
        return np.append(first, values[1:])

    cases = {
        "regular": {},
        "looks perfect": {name: replace_first(base[name], 1e20) for name in "xy"},
        "looks collinear": {name: replace_first(base[name], 1e20) for name in "xz"},
        "exact at 2e12": {"x": replace_first(x, 2e12), "y": 2 * replace_first(x, 2e12)},
        "exact at 2e11": {"x": replace_first(x, 2e11), "y": 2 * replace_first(x, 2e11)},
        "exact and large": {"x": 1e18 * x, "y": 2e18 * x},
    }
    return pl.concat(
        pl.DataFrame(base | overrides).with_columns(case=pl.lit(case))
        for case, overrides in cases.items()
    )


def join_summary_and_coefficients(model):
    return model.summary().join(model.coefficients(), on="case", maintain_order="right")


if __name__ == "__main__":
    import fitexpr  # noqa: F401

    for name, formula in FORMULAS.items():
        model = generate_precision_cases().fit.ols(formula, by="case")
        model.write_parquet(FIXTURE_DIRECTORY / f"precision_{name}_v1.parquet")
        join_summary_and_coefficients(model).write_csv(
            FIXTURE_DIRECTORY / f"precision_{name}_v1.csv"
        )
