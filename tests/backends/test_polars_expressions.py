"""Metrics as polars expressions: streaming, output names and inputs."""

import polars as pl
import pytest
from support.interfaces import has_in_memory_fallback, needs_polars_2_2

import fitexpr as fx

DF = pl.DataFrame({"g": [1, 1, 1, 2], "y": [1, 2, 3, 9], "z": [1, 3, 5, 9], "p": [1, 2, 4, 9]})
DEFAULT_METRICS = ["n", "n_missing", "sst", "ssr", "sse", "mse", "rmse", "r2"]


@needs_polars_2_2
@pytest.mark.parametrize(
    "name", [*DEFAULT_METRICS, "cross_term", "explained_ratio", "kge", "summary"]
)
@pytest.mark.parametrize("missing", ["drop", "propagate"])
def test_unweighted_expressions_stream(name, missing):
    metric = getattr(pl.col("y").fit, name)("p", missing=missing)
    assert not has_in_memory_fallback(DF.lazy().group_by("g").agg(metric))
    assert not has_in_memory_fallback(DF.lazy().select(metric))


def test_fallback_detection_finds_non_streaming_aggregate():
    assert has_in_memory_fallback(DF.lazy().group_by("g").agg(pl.col("y").median()))


@pytest.mark.parametrize("weights", [None, "z"])
def test_expression_output_names_and_dtypes(weights):
    y, options = pl.col("y").fit, {"weights": weights}
    assert DF.select(y.sst(**options), y.r2("p", **options)).columns == ["sst", "r2"]
    assert DF.select(y.r2("p", **options).alias("custom")).columns == ["custom"]
    multi_output = DF.group_by("g").agg(pl.col("y", "z").fit.sse("p", **options).name.keep())
    assert multi_output.columns == ["g", "y", "z"]
    struct = DF.select(y.summary("p", prefix="a_", **options)).unnest("a_summary")
    assert struct.columns == [f"a_{name}" for name in DEFAULT_METRICS]
    assert struct.dtypes == [pl.Int64] * 2 + [pl.Float64] * 6


def test_summary_adds_adj_r2_with_n_predictors(backend):
    assert backend.to_polars(backend(DF).fit.summary("y", "p")).columns == DEFAULT_METRICS
    assert backend.to_polars(backend(DF).fit.summary("y", "p", n_predictors=0)).columns == [
        *DEFAULT_METRICS,
        "adj_r2",
    ]


def test_prediction_accepts_any_expression():
    assert DF.select(fx.r2("y", pl.col("y").mean())).item() == pytest.approx(0)
    assert DF.select(fx.sse("y", pl.lit(0), weights=pl.lit(2))).item() == 190
    assert DF.fit.sse("y", pl.col("y") + 2, by=pl.col("g") > 1).rows() == [(False, 12), (True, 4)]
