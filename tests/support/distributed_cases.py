"""Data and arguments for backends that process rows in parts."""

from itertools import pairwise

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import fitexpr as fx


def generate_edge_case_frame(row_count=3000):
    """Return rows with a large offset, skewed and null keys, and NaN in `p` and half of `late`."""
    rng = np.random.default_rng(9)
    x = rng.normal(size=row_count)
    y = 1e9 + x + rng.normal(size=row_count)
    return pl.DataFrame(
        {
            "g": rng.choice(
                ["big", "b", "c", None], row_count, p=[0.85, 0.05, 0.05, 0.05]
            ).tolist(),
            "k": np.arange(row_count) // 1100,
            "x": 1e9 + x,
            "y": y,
            "p": np.where(rng.random(row_count) < 0.1, np.nan, y + rng.normal(size=row_count)),
            "late": np.where(np.arange(row_count) < row_count // 2, np.nan, y + 1),
            "w": rng.choice([0, 0.5, 1e6], row_count),
        }
    )


BINS = fx.bins("x", [1e9 - 1, 1e9, 1e9 + 1])
SCALES = generate_edge_case_frame().fit.naive_scale("y", by="g")
QUANTILES = {"pred": {0.25: "p", 0.75: "late"}, "by": "g", "intervals": [0.5], "totals": True}
COMPARISONS = [
    {"pred": "p", "baseline": "x", "by": "g", "min_predicted": 0.8, "totals": True},
    {"pred": "p", "baseline": "late", "slices": ["g"], "metrics": ["mae", "rmse"], "weights": "w"},
    {"pred": "x", "baseline": "p", "across": ["k", "g"], "metric": "rmse"},
    {"pred": "late", "baseline": "p", "across": ["k", "g"], "across_weights": "k"},
]
SUMMARIES = [
    {"pred": "p", "by": ["g", "k"], "metrics": "mae", "shrink": True},
    {"pred": "p"},
    {"pred": "p", "by": "g", "weights": "w", "metrics": ["n", "r2", "corr", "mae", "max_error"]},
    {"pred": ["p", "late"], "by": ["g"]},
    {"pred": "p", "by": ["k", "g"], "totals": "rollup"},
    {"pred": ["p", "late"], "by": "k", "slices": ["g", BINS, ("g", BINS)], "metrics": ["n", "mse"]},
    {"pred": "p", "by": BINS, "metrics": ["n", "mse"]},
    {"pred": ["p", "late"], "across": "g", "metrics": ["mase", "rmsse"], "scale": SCALES},
    {"pred": "p", "by": "g", "across": "k", "across_weights": "k", "metrics": "mae"},
]


def assert_frames_close(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=1e-11, abs_tol=1e-12)


def split_row_ranges(row_count, rng, range_count):
    """Return `range_count` consecutive (start, stop) ranges of random length, possibly empty."""
    return list(pairwise([0, *np.sort(rng.integers(0, row_count + 1, range_count - 1)), row_count]))


def generate_predictions(rng, row_count):
    """Return the columns `y`, `p` and `late`, which is NaN in the first half of the rows."""
    y = rng.normal(size=row_count)
    late = np.where(np.arange(row_count) < row_count // 2, np.nan, y + 1)
    return {"y": y, "p": y + rng.normal(size=row_count), "late": late}
