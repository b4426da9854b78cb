"""The states and models in `fixtures/release_0_2`, and the values that release gave for them.

Running this file under commit dd994f3 wrote those fixtures. They are never written again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import fitexpr as fx

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release_0_2"
INDEX = np.arange(48)
ROWS = pl.DataFrame(
    {
        "store": np.array(["a", "b"])[INDEX % 2],
        "kind": np.array(["u", "v", "w"])[INDEX % 3],
        "firm": INDEX // 2 % 4,
        "year": INDEX // 10,
        "y": INDEX**2 % 17 + 1 + INDEX / 8,
        "x": INDEX * 7 % 11 + 1.0,
        "z": INDEX * 5 % 13 + 2.0,
        "w": INDEX % 7 + 1.0,
    }
).with_columns(upper=pl.col("x") + 9, sparse=pl.when(pl.col("z") > 3).then("z"))
PANDAS_ROWS = pd.DataFrame(ROWS.to_dict(as_series=False))

ERROR_METRICS = [
    *"n n_missing r2 corr mae bias max_error mape smape wape msle".split(),
    fx.metric("nrmse", normalizer="range"),
]
OPTION_METRICS = [
    "poisson_deviance",
    fx.metric("huber", delta=2),
    fx.metric("pinball", quantile=0.75),
    fx.metric("d2_tweedie", power=1.5),
]
AUXILIARY_METRICS = ["n", "skill", "relative_mae", "mase", fx.metric("rmsse", scale="w")]
INTERVAL_METRICS = ["n", "coverage", "interval_width", fx.metric("interval_score", level=0.8)]
WEIGHTED_METRICS = ["mae", fx.metric("aic", n_predictors=1), fx.metric("mase", scale=2)]


def register_user_loss():
    def capped_cost(truth, pred, price, cap=5.0):
        return np.minimum(abs(truth - pred), cap) * price

    fx.register_metric("capped_cost", loss=capped_cost)
    return ["n", fx.metric("capped_cost", price="sparse", cap=3)]


def create_state_cases():
    """Return the rows, the prediction and the other arguments of `moments`, by fixture name."""
    return {
        "errors": (ROWS, "x", {"by": "store", "metrics": ERROR_METRICS}),
        "options": (ROWS, "x", {"by": "store", "metrics": OPTION_METRICS}),
        "references": (
            ROWS,
            "x",
            {"baseline": "sparse", "scale": "z", "metrics": AUXILIARY_METRICS},
        ),
        "intervals": (ROWS, "x", {"low": "x", "high": "upper", "metrics": INTERVAL_METRICS}),
        "weighted": (ROWS, "x", {"by": "store", "weights": "w", "metrics": WEIGHTED_METRICS}),
        "user_loss": (ROWS, "x", {"by": "store", "metrics": register_user_loss()}),
        "slices": (ROWS, "x", {"slices": ["kind", fx.bins("z", [5])], "metrics": ["n", "mse"]}),
        "expression": (ROWS, pl.col("x") * 2, {"missing": "propagate", "metrics": ["n", "mse"]}),
        "wide": (PANDAS_ROWS, ["x", "sparse"], {"by": "firm", "metrics": ["n", "mse"]}),
    }


MODELS = {
    "columns": lambda: ROWS.fit.ols("y", ["x", "kind"], by="store", weights="w"),
    "no_intercept": lambda: ROWS.fit.ols("y", "x", intercept=False, missing="propagate"),
    "interactions": lambda: ROWS.fit.ols("y ~ x * kind + C(firm)"),
    "functions": lambda: ROWS.fit.ols("log(y) ~ log1p(x) + sqrt(z) + exp(w)"),
    "arithmetic": lambda: ROWS.fit.ols("y ~ I(x**2 / z - w * 2 + 1)"),
    "learned": lambda: ROWS.fit.ols("y ~ poly(x, 2) + scale(z) + center(w)", by="store"),
    "one_effect": lambda: PANDAS_ROWS.fit.ols("y ~ x | firm", by="store"),
    "two_effects": lambda: ROWS.fit.ols("y ~ x + kind | firm + year"),
    "crossed_effect": lambda: ROWS.fit.ols("y", "x", absorb=[("firm", "store")]),
}


def to_columns(table):
    """Return a polars table as lists by column name."""
    return table.to_dict(as_series=False)


def summarize_state(state, metrics):
    """Return the metrics of each segment and of all segments together."""
    return [to_columns(state.summary(by=by, metrics=metrics)) for by in (None, [])]


def summarize_model(model):
    """Return a model's summary, its coefficients and some predictions."""
    predictions = model.predict(ROWS.head(6)).to_frame("prediction")
    return list(map(to_columns, (model.summary(), model.coefficients(), predictions)))


def write_fixtures():
    FIXTURE_DIRECTORY.mkdir()
    expected = {}
    for name, (rows, pred, options) in create_state_cases().items():
        path = FIXTURE_DIRECTORY / f"state_{name}.parquet"
        rows.fit.moments("y", pred, **options).write_parquet(path)
        state = fx.read_moments(path, host="polars")
        expected[path.stem] = summarize_state(state, options["metrics"])
    for name, fit_model in MODELS.items():
        path = FIXTURE_DIRECTORY / f"model_{name}.parquet"
        fit_model().write_parquet(path)
        expected[path.stem] = summarize_model(fx.read_model(path, host="polars"))
    for name, tables in expected.items():
        (FIXTURE_DIRECTORY / f"{name}.json").write_text(json.dumps(tables) + "\n")


if __name__ == "__main__":
    write_fixtures()
