"""Simulated features and errors for the segment search."""

import numpy as np
import polars as pl

FEATURES = ["region", "flag", "size", "age", "day"]


def simulate_features(row_count=4000, seed=0, planted=None):
    """Return `FEATURES` with t(5) errors, which are tripled where `planted` holds."""
    rng = np.random.default_rng(seed)
    data = pl.DataFrame(
        {
            "region": rng.choice(["north", "south", "east", "west", None], row_count).tolist(),
            "flag": rng.random(row_count) < 0.3,
            "size": rng.integers(1, 6, row_count),
            "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(0, 100, row_count)),
            "day": pl.Series(rng.integers(20_000, 20_010, row_count)).cast(pl.Date),
            "y": rng.standard_t(5, row_count),
            "w": rng.uniform(0.2, 2, row_count),
        }
    ).with_columns(p=0.0)
    if planted is None:
        return data
    return data.with_columns(pl.col("y") * pl.when(planted).then(3).otherwise(1))
