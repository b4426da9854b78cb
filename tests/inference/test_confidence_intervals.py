"""Tests of confidence intervals (`ci=`)."""

import io
import tracemalloc

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from support.populations import compute_coverage, draw_sample, get_population

import fitexpr as fx
from fitexpr.inference import bootstrap
from fitexpr.runtime import threads

# With p ~ N(0, 4) and y = p + e: MSE, MAE and the median absolute error of e.
TRUE_ERROR_METRICS = {
    "normal": (1, np.sqrt(2 / np.pi), stats.norm.ppf(0.75)),
    "laplace": (2, 1, np.log(2)),
}


def simulate_segments(segment_count, rows, errors="normal"):
    rng = np.random.default_rng(8)
    size = segment_count * rows
    p = rng.normal(0, 2, size)
    columns = {"y": p + getattr(rng, errors)(size=size), "p": p, "w": rng.uniform(0.5, 2, size)}
    return pl.DataFrame({"g": np.arange(size) // rows, **columns})


@pytest.mark.parametrize(("errors", "weights"), [("normal", None), ("laplace", "w")])
def test_coverage_is_nominal_for_150_rows(errors, weights):
    mse, mae, median = TRUE_ERROR_METRICS[errors]
    true_values = {"mse": mse, "rmse": mse**0.5, "mae": mae, "median_ae": median, "bias": 0}
    true_values |= {"r2": 4 / (4 + mse), "corr": (4 / (4 + mse)) ** 0.5}
    data = simulate_segments(2000, 150, errors)
    table = data.fit.summary(
        "y", "p", by="g", metrics=list(true_values), weights=weights, ci=0.95, resamples=399
    )
    for name, value in true_values.items():
        assert 0.92 <= compute_coverage(table, name, value) <= 0.98, name


def test_cluster_restores_coverage_for_dependent_rows():
    data = simulate_segments(1000, 60).with_row_index("cluster")
    copies = pl.concat([data] * 5)
    options = {"by": "g", "metrics": "bias", "ci": 0.95, "resamples": 199}
    assert compute_coverage(copies.fit.summary("y", "p", **options), "bias", 0) < 0.7
    clustered = copies.fit.summary("y", "p", cluster="cluster", **options)
    assert 0.92 < compute_coverage(clustered, "bias", 0) < 0.98


def test_large_segment_matches_normal_interval():
    data = simulate_segments(1, 20_000).with_columns(pl.col("y", "p") + 1e9)
    row = data.fit.summary("y", "p", metrics=["mse", "rmse"], ci=0.9).row(0, named=True)
    squares = (data["y"] - data["p"]).to_numpy() ** 2
    expected = stats.norm.interval(0.9, squares.mean(), stats.sem(squares))
    assert (row["mse_low"], row["mse_high"]) == pytest.approx(
        expected, abs=0.25 * stats.sem(squares)
    )
    assert row["rmse_low"] ** 2 == pytest.approx(row["mse_low"], rel=1e-5)


def test_seed_determines_limits_on_every_backend(backend):
    data = simulate_segments(3, 40)
    options = {"by": "g", "metrics": ["n", "r2"], "ci": 0.95}
    table = backend.to_polars(backend(data).fit.summary("y", "p", **options))
    assert table.columns == ["g", "n", "r2", "r2_low", "r2_high"]
    assert_frame_equal(table, data.fit.summary("y", "p", **options), check_exact=True)
    assert not table.equals(data.fit.summary("y", "p", seed=1, **options))


def test_limits_are_null_for_few_rows_constant_errors_and_maxima(backend):
    too_small = simulate_segments(1, 4)
    constant = simulate_segments(1, 30).with_columns(pl.col("g") + 1, y=0.0)
    data = pl.concat(
        [too_small, constant.with_columns(p=0.0), constant.with_columns(pl.col("g") + 1, p=0.1)]
    )
    options = {"by": "g", "metrics": ["mse", "max_error"], "ci": 0.95, "weights": "w"}
    table = backend.to_polars(backend(data).fit.summary("y", "p", **options))
    assert table["mse_low", "mse_high", "max_error_low"].rows() == [(None, None, None)] * 3


@pytest.mark.parametrize(
    ("name", "rows", "metrics", "min_coverage", "max_coverage"),
    [
        ("normal", 30, ["mse", "mae", "r2", "corr"], 0.93, 0.97),
        ("Laplace", 30, ["mse", "mae", "bias"], 0.93, 0.97),
        ("flights", 30, ["mse", "mae"], 0.92, 0.98),
        ("diamonds", 30, ["mse", "mae"], 0.92, 0.98),
        ("diamonds", 50, ["r2", "corr"], 0.9, 0.98),
        ("0/1 at 20%", 50, ["mae"], 0.94, 0.99),
    ],
)
def test_coverage_for_small_segments(name, rows, metrics, min_coverage, max_coverage):
    table = draw_sample(name, 3000, rows).fit.summary(
        "y", "p", by="g", metrics=metrics, ci=0.95, resamples=399
    )
    for metric in get_population(name).fit.summary("y", "p", metrics=metrics):
        assert (
            min_coverage <= compute_coverage(table, metric.name, metric.item()) <= max_coverage
        ), metric.name


def test_coverage_for_segments_with_different_distributions():
    names = ["normal", "t(5)", "flights"]
    parts = [draw_sample(name, 1500, 50).with_columns(kind=pl.lit(name)) for name in names]
    options = {"metrics": "mse", "ci": 0.95, "resamples": 399}
    table = pl.concat(parts).fit.summary("y", "p", by=["kind", "g"], **options)
    for name in names:
        true_mse = get_population(name).fit.mse("y", "p")
        assert 0.92 <= compute_coverage(table.filter(kind=name), "mse", true_mse) <= 0.99, name


def test_outlier_barely_widens_other_segments_intervals():
    data = simulate_segments(100, 100)
    options = {"by": "g", "metrics": "mse", "ci": 0.95}
    before = data.fit.summary("y", "p", **options)[1:]
    data[0, "y"] = 1e12
    after = data.fit.summary("y", "p", **options)[1:]
    assert ((after["mse_high"] - after["mse"]) / (before["mse_high"] - before["mse"])).max() < 1.3


@pytest.mark.parametrize("options", [{"cluster": "fold"}, {"across": "fold"}])
def test_coverage_for_five_clusters_or_units(options):
    data = simulate_segments(2000, 50).with_columns(fold=pl.int_range(pl.len()) // 10)
    shift = np.random.default_rng(0).normal(size=10_000).repeat(10)
    data = data.with_columns(pl.col("p") + shift)
    table = data.fit.summary("y", "p", by="g", metrics="bias", ci=0.95, resamples=199, **options)
    assert table["bias_low"].null_count() == 0
    assert 0.94 < compute_coverage(table, "bias", 0) < 0.99


@pytest.mark.parametrize("jitter", [0, 1e-9])
def test_tied_errors_approximate_clopper_pearson_interval(jitter):
    data = pl.DataFrame({"y": [*jitter * np.arange(27.0), 1, 1, 1], "p": 0})
    table = data.fit.summary("y", "p", metrics="mae", ci=0.95)
    exact = stats.binomtest(3, 30).proportion_ci()
    assert table["mae_low", "mae_high"].row(0) == pytest.approx(tuple(exact), abs=0.02)


def test_rare_errors_are_covered_or_undefined():
    table = draw_sample("0/1 at 2%", 2000, 30).fit.summary("y", "p", by="g", metrics="mae", ci=0.95)
    assert table["mae_high"].is_null().equals(table["mae"] == 0)
    assert compute_coverage(table, "mae", 0.02) > 0.95


@pytest.mark.parametrize(("name", "rows"), [("t(3)", 5), ("90% zeros", 30), ("0/1 at 20%", 5)])
def test_limits_are_finite_bounded_and_consistent_with_powers(name, rows):
    names = ["mse", "rmse", "r2", "corr", "squared_corr", "smape", "wape", "kge", "ccc", "nrmse"]
    data = draw_sample(name, 300, rows)
    table = data.fit.summary("y", "p", by="g", metrics=names, ci=0.95, weights="w", resamples=99)
    for metric in names:
        limits = table.select(f"{metric}_low", metric, f"{metric}_high").drop_nulls().to_numpy()
        low, high = fx.metrics()[metric].bounds
        assert len(limits) > 50
        assert np.isfinite(limits).all()
        assert (np.diff(limits, prepend=low, append=high) >= 0).all()
    for end in ("low", "high"):
        np.testing.assert_allclose(table[f"rmse_{end}"] ** 2, table[f"mse_{end}"], rtol=1e-12)
    positive = table.filter(pl.col("corr_low") > 0)
    assert len(positive)
    np.testing.assert_allclose(positive["corr_low"] ** 2, positive["squared_corr_low"], rtol=1e-12)


def test_long_data_matches_wide_data(backend):
    wide = simulate_segments(3, 40).with_columns(q=pl.col("p") ** 3).with_row_index("case")
    long = wide.unpivot(["p", "q"], index=["g", "y", "case"])
    for keys in ({"by": "g"}, {"by": "g", "across": "case"}):
        options = {"metrics": "mse", "ci": 0.95, **keys}
        actual = backend(long).fit.summary("y", "value", model="variable", on="case", **options)
        assert_frame_equal(backend.to_polars(actual), wide.fit.summary("y", ["p", "q"], **options))


def test_models_and_totals_match_separate_summaries(backend):
    data = simulate_segments(2, 40).with_columns(q=pl.when(pl.col("w") > 0.7).then(pl.col("p") / 2))
    options = {"metrics": ["mae", "r2"], "ci": 0.95}
    table = backend.to_polars(
        backend(data).fit.summary("y", ["p", "q"], by="g", totals=True, **options)
    )
    for model in "pq":
        actual = table.filter(model=model).drop("g", "model", "pooled")
        rows = data.drop_nulls()
        assert_frame_equal(actual[:2], rows.fit.summary("y", model, by="g", **options).drop("g"))
        assert_frame_equal(actual[2:], rows.fit.summary("y", model, **options))


def test_peak_memory_is_independent_of_resamples_for_large_segments():
    df = simulate_segments(2, 20_000).to_pandas()
    peaks = []
    for resamples in (100, 100, 4000):
        tracemalloc.start()
        df.fit.summary("y", "p", by="g", metrics="mse", ci=0.95, resamples=resamples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_t_statistics_of_all_segments_are_not_held_at_once(monkeypatch):
    monkeypatch.setenv("FITEXPR_THREADS", "2")
    df = simulate_segments(20, 100)
    options = {"by": "g", "metrics": ["mse", "r2", "bias"], "ci": 0.95}
    df.fit.summary("y", "p", **options)
    tracemalloc.start()
    df.fit.summary("y", "p", resamples=100_000, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.4 * (20 * 3 * 100_000 * 8)


def test_task_size_does_not_change_limits(monkeypatch):
    df = pl.concat(
        [simulate_segments(30, 12), simulate_segments(2, 300).with_columns(pl.col("g") + 30)]
    )
    expected = df.fit.summary("y", "p", by="g", ci=0.95)
    for draws in (1 << 12, 1 << 16):
        monkeypatch.setattr(bootstrap, "DRAWS_PER_TASK", draws)
        assert_frame_equal(df.fit.summary("y", "p", by="g", ci=0.95), expected, check_exact=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ci": 95}, ValueError, "between 0 and 1"),
        ({"ci": 0.99, "resamples": 50}, ValueError, "199 or more"),
        ({"cluster": "g"}, TypeError, "needs ci="),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        simulate_segments(1, 20).fit.summary("y", "p", **options)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_in_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(threads, "PROGRESS_DELAY_SECONDS", 0)
    simulate_segments(1, 30_000).fit.summary("y", "p", metrics="mse", ci=0.95)
    assert ("resampling" in stderr.getvalue()) == is_terminal
