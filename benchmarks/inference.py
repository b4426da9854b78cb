"""Intervals, the search for weak segments, and the gate."""

import numpy as np
import polars as pl
from evaluation import SLICES, generate_sliced_frame
from scipy.stats import bootstrap
from sliceline import Slicefinder
from timing import Y, generate_predictions, print_peer_comparison

import fitexpr  # noqa: F401


def benchmark_intervals():
    frame = generate_predictions(100_000, 50)
    df = frame.to_pandas()

    def run_scipy():
        groups = ((df["y"] - df["p"]) ** 2).groupby(df["g"])
        options = {"n_resamples": 1000, "method": "percentile", "rng": 0}
        return [
            bootstrap([g.to_numpy()], np.mean, **options).confidence_interval for _, g in groups
        ]

    print_peer_comparison(
        "intervals, 100,000 rows, 50 groups",
        [frame],
        lambda df: df.fit.summary("y", "p", by="g", metrics="mse", ci=0.95)[
            ["mse_low", "mse_high"]
        ],
        lambda _: {"scipy": run_scipy},
        extract_values=np.asarray,
        rtol=0.04,
    )


def benchmark_search(row_count):
    rng = np.random.default_rng(0)
    codes, names = rng.integers(0, 8, (row_count, 8)), list("abcdefgh")
    is_weak = (codes[:, 0] == 3) & (codes[:, 1] == 5)
    errors = rng.normal(size=row_count) * (1 + 2 * is_weak)
    frame = (
        pl.DataFrame(codes, names).cast(pl.String).cast(pl.Categorical).with_columns(y=errors, p=0)
    )

    def run_sliceline():
        finder = Slicefinder(alpha=0.95, k=10, max_l=2, min_sup=30, verbose=False)
        return finder.fit(codes, errors**2).top_slices_statistics_[0]["slice_size"]

    print_peer_comparison(
        f"weak segments, {row_count:,} rows, 8 features",
        [frame],
        lambda df: df.fit.worst_segments("y", "p", features=names)["n"][0],
        lambda _: {"sliceline": run_sliceline},
        extract_values=float,
    )


def benchmark_gate():
    frame, options = generate_sliced_frame(), {"slices": SLICES, "metrics": ["rmse", "mae"]}
    print_peer_comparison(
        "a gate over eight slices, 2M rows",
        [frame.with_columns(q=Y + np.random.default_rng(1).normal(0, 5, frame.height))],
        lambda df: df.fit.gate("y", "p", baseline="q", margin=0.02, **options),
        lambda df: {"`summary`": lambda: df.fit.summary("y", "p", **options)},
    )


if __name__ == "__main__":
    benchmark_intervals()
    benchmark_search(100_000)
    benchmark_gate()
