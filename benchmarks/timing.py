"""Time fitexpr and its peers side by side, after checking that their results agree."""

import gc
import sys
import time
from functools import partial
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import polars as pl

Y, P, W = pl.col("y"), pl.col("p"), pl.col("w")
SQUARED_ERROR = (Y - P) ** 2
R2 = (1 - SQUARED_ERROR.mean() / Y.var(ddof=0)).alias("r2")
WEIGHTED_R2 = 1 - (W * SQUARED_ERROR).sum() / ((W * Y * Y).sum() - (W * Y).sum() ** 2 / W.sum())
SQL_R2 = "1 - avg((y - p) * (y - p)) / var_pop(y)"

SLOW_PEER_SECONDS = 1.5
"""A peer that takes longer than this runs only once."""


def time_call(function, repeat_count=1):
    """Return the seconds that `repeat_count` calls of `function` take, and the last result."""
    start = time.perf_counter()
    for _ in range(repeat_count):
        result = function()
    return time.perf_counter() - start, result


def measure_best_times(functions, repeat_count, round_count=9, budget_seconds=1.0):
    """Return each function's minimum time. Rounds are interleaved, so drift affects all alike."""
    best, total = dict.fromkeys(functions, np.inf), dict.fromkeys(functions, 0.0)
    for _ in range(round_count):
        for name, function in functions.items():
            if total[name] < budget_seconds:
                elapsed, _ = time_call(function, repeat_count)
                best[name] = min(best[name], elapsed / repeat_count)
                total[name] += elapsed
    return best


def sort_by_group(result):
    """Return `result` sorted by `g` if it has one row per group, and None otherwise."""
    if isinstance(result, pd.Series | pd.DataFrame) and result.index.name == "g":
        return result.sort_index() if result.index.is_unique else None
    if isinstance(result, pl.DataFrame) and "g" in result and result["g"].dtype.is_integer():
        return result.sort("g") if result["g"].is_unique().all() else None
    return None


def assert_results_agree(fitexpr_result, peer_result, extract_values, rtol, label):
    """Compare group by group if both are tables of one library, and as multisets otherwise."""
    results = [sort_by_group(fitexpr_result), sort_by_group(peer_result)]
    is_keyed = results[0] is not None and type(results[0]) is type(results[1])
    results = results if is_keyed else [fitexpr_result, peer_result]
    expected, actual = (np.asarray(extract_values(result), dtype=float) for result in results)
    row_count = len(results[0]) if is_keyed and expected.shape[:1] == (len(results[0]),) else 1
    # A hand-written formula gives an infinity where fitexpr's result is undefined.
    expected, actual = (
        np.sort(np.where(np.isfinite(values), values, np.nan).reshape(row_count, -1))
        for values in (expected, actual)
    )
    assert np.isfinite(expected).any(), label
    if row_count == 1:  # peers omit the groups and terms that have no value
        expected, actual = expected[~np.isnan(expected)], actual[~np.isnan(actual)]
    atol = 1e-7 * min(1, np.nanmedian(abs(expected)))
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=label)


class Speedup(NamedTuple):
    """The fastest peer's time divided by fitexpr's, and the name of that peer."""

    ratio: float
    peer: str

    def __str__(self):
        return f"{self.ratio:,.0f}" if self.ratio >= 9.95 else f"{self.ratio:#.2g}"


def measure_speedup(title, run_fitexpr, peers, *, extract_values=None, rtol=1e-6, **timing_options):
    """Return the speedup of `run_fitexpr` over the fastest of `peers`; log the times to stderr.

    `extract_values` maps a result to the numbers that must agree within `rtol`.
    """
    gc.collect()
    expected, first_times = run_fitexpr(), {}
    for name, run_peer in peers.items():
        first_times[name], result = time_call(run_peer)
        if extract_values:
            assert_results_agree(expected, result, extract_values, rtol, f"{title}: {name}")
    del expected, result
    fast_peers = {name: run for name, run in peers.items() if first_times[name] < SLOW_PEER_SECONDS}
    repeat_count = 10 if min(first_times.values()) < 0.005 else 1
    times = first_times | measure_best_times(
        {"fitexpr": run_fitexpr, **fast_peers}, repeat_count, **timing_options
    )
    fitexpr_time = times.pop("fitexpr")
    peer = min(times, key=times.get)
    message = f"{title}: {fitexpr_time * 1e3:.3g} ms, {peer} {times[peer] * 1e3:.3g} ms"
    print(message, file=sys.stderr, flush=True)
    return Speedup(times[peer] / fitexpr_time, peer)


def print_header(*headings):
    """Print the header of a Markdown table."""
    print("\n| " + " | ".join(headings) + " |\n|---" + "|--:" * (len(headings) - 1) + "|")


def print_row(label, *cells):
    """Print a row of a Markdown table. The items of a list share a cell."""
    texts = (" / ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells)
    print(f"| {label} | " + " | ".join(texts) + " |", flush=True)


def print_peer_comparison(title, frames, run_fitexpr, get_peers, **options):
    """Print the speedups on pandas and polars. Both callables take one library's `frames`."""
    backends = {"pandas": [frame.to_pandas() for frame in frames], "polars": frames}
    speedups = [
        measure_speedup(
            f"{title}, {name}", partial(run_fitexpr, *data), get_peers(*data), **options
        )
        for name, data in backends.items()
    ]
    print_row(title, " or ".join(dict.fromkeys(speedup.peer for speedup in speedups)), *speedups)


def collect_if_lazy(result):
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def extract_float_columns(result):
    if isinstance(result, pd.Series | pd.DataFrame):
        result = pd.DataFrame(result).select_dtypes("floating")
        return result.to_numpy(float, na_value=np.nan)
    return pl.DataFrame(result).select(pl.selectors.float()).to_numpy()


def prepare_duckdb_query(frame, sql):
    """Copy `frame` into the DuckDB table `t`, and return a function that runs `sql` on it."""
    connection = duckdb.connect()
    connection.register("source", frame.to_arrow())
    casts = ", ".join(
        f'"{name}"::enum({", ".join(map(repr, dtype.categories))}) as "{name}"'
        if isinstance(dtype, pl.Enum)
        else f'"{name}"'
        for name, dtype in frame.schema.items()
    )
    connection.execute(f"create table t as select {casts} from source")
    return lambda: connection.sql(sql).to_arrow_table()


def generate_predictions(row_count, group_count, seed=0):
    """Return a frame of shuffled integer groups `g`, a truth `y` and a prediction `p`."""
    rng = np.random.default_rng(seed)
    y = rng.normal(100, 15, row_count)
    return pl.DataFrame(
        {"g": rng.integers(0, group_count, row_count), "y": y, "p": y + rng.normal(0, 5, row_count)}
    )
