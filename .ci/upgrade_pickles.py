"""The upgrade step for pickles of release 0.2. `.ci/upgrade` runs each stage in its own process."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import polars as pl

import fitexpr as fx

ROWS = pl.DataFrame({"store": ["a", "b"] * 4, "x": range(8), "y": [1, 3, 2, 7, 5, 6, 9, 8]})


def compute_values(state, model):
    """Return some metrics of `state`, and then the predictions of `model`."""
    metrics = state.summary(metrics=["n", "r2", "mae"]).drop("store")
    return [*metrics.to_numpy().ravel(), *model.predict(ROWS)]


def write_pickle():
    """Pickle a state and a model, and record their values."""
    state, model = ROWS.fit.moments("y", "x", by="store"), ROWS.fit.ols("y ~ x", by="store")
    Path("old.pickle").write_bytes(pickle.dumps((state, model)))
    Path("expected.json").write_text(json.dumps(compute_values(state, model)))


def convert_pickle():
    """Store the pickle's contents as Parquet, as a user does before upgrading."""
    state, model = pickle.loads(Path("old.pickle").read_bytes())
    state.write_parquet("state.parquet")
    model.write_parquet("model.parquet")


def check_files():
    """Check the values of the Parquet files, and of new pickles of their contents."""
    stored = fx.read_moments("state.parquet"), fx.read_model("model.parquet")
    expected = json.loads(Path("expected.json").read_text())
    for state, model in (stored, pickle.loads(pickle.dumps(stored))):
        np.testing.assert_allclose(compute_values(state, model), expected, rtol=1e-12)


{"write": write_pickle, "convert": convert_pickle, "check": check_files}[sys.argv[1]]()
