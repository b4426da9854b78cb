"""Mappings by model: predictions, interval limits and metric options."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fitexpr as fx
from fitexpr.plotting.formatting import format_number

LOW, HIGH = {"a": "a_low", "b": "b_low"}, {"b": "b_high", "a": "a_high"}
PREDICTOR_COUNTS = {"b": 7, "a": 1}
PENALIZED_METRICS = ["aic", "bic", "adj_r2", "residual_se"]


@pytest.fixture(scope="module")
def frame():
    truth, a_error, b_error = np.random.default_rng(0).normal(size=(3, 60))
    a, b = truth + a_error, truth + 2 * b_error
    return pl.DataFrame(
        {"row": range(60), "g": [0, 1] * 30, "y": truth, "a": a, "b": b}
        | {"a_low": a - 1.5, "a_high": a + 1.5, "b_low": b - 0.5, "b_high": b + 0.5}
    )


def to_long(frame):
    return pl.concat(
        frame.select("row", "g", "y", who=pl.lit(m), pred=m, low=LOW[m], high=HIGH[m]) for m in "ab"
    )


def select_model(table, model):
    return table.filter(pl.col("model").cast(pl.String) == model).drop("model")


def compute_coverage(frame, model):
    return frame.select(pl.col("y").is_between(LOW[model], HIGH[model]).mean()).item()


def test_mapping_scores_values_under_keys(backend, frame):
    table = backend.to_polars(
        backend(frame).fit.summary("y", {"b": "a", "new": "b"}, metrics="mae")
    )
    assert table["model"].to_list() == ["b", "new"]
    expected = [(frame["y"] - frame[column]).abs().mean() for column in "ab"]
    assert table["mae"].to_list() == pytest.approx(expected)


def test_mapping_accepts_arrays_and_expressions(frame):
    values = frame["y"].to_numpy() + 3
    assert frame.to_pandas().fit.mae("y", {"a": values}).to_dict() == pytest.approx({"a": 3})
    grouped = frame.to_pandas().groupby("g")["y"]
    assert grouped.fit.mae({"a": values}).tolist() == pytest.approx([3, 3])
    models = {"a": list(values), "mean": pl.col("y").mean()}
    table = frame.fit.summary("y", models, by="g", metrics=["mae", "r2"])
    assert select_model(table, "a")["mae"].to_list() == pytest.approx([3, 3])
    assert select_model(table, "mean")["r2"].to_list() == pytest.approx([0, 0], abs=1e-12)


@pytest.mark.parametrize(
    ("pred", "error", "message"),
    [
        ([np.zeros(60), np.ones(60)], ValueError, r"pred\[0\].*pass a mapping"),
        (["a", pl.Series(np.ones(60))], ValueError, r"pred\[1\].*pass a mapping"),
        ({0.1: "a", 0.9: "b"}, TypeError, "quantile forecast"),
        ({"a": {0.1: "a"}}, TypeError, "quantile forecast"),
        ({"a": ["a", "b"]}, TypeError, "one column"),
        ({None: "a"}, TypeError, "model names as text"),
        ({}, ValueError, "empty"),
    ],
)
def test_invalid_predictions_raise(frame, pred, error, message):
    with pytest.raises(error, match=message):
        frame.fit.mae("y", pred)


@pytest.mark.parametrize(
    "call",
    [
        lambda df: df.fit.mae("y", "a", by={"g": "row"}),
        lambda df: df.fit.mae("y", "a", weights={"a": "row"}),
        lambda df: df.fit.summary("y", "a", slices={"g": "row"}),
        lambda df: df.fit.ols("y", {"a": "b"}),
        lambda df: df.fit.compare("y", "a", baseline={"a": "b"}),
        lambda df: df.fit.worst_segments("y", {"a": "b"}, features="g"),
        lambda _: fx.mae("y", {"a": "b"}),
        lambda _: fx.coverage("y", LOW, HIGH),
    ],
)
def test_mapping_raises_where_unsupported(frame, call):
    with pytest.raises(TypeError, match="mapping"):
        call(frame)


@pytest.mark.parametrize("pred", [["a", "b"], None])
def test_limits_by_model(backend, frame, pred):
    table = backend.to_polars(
        backend(frame).fit.summary("y", pred, metrics="coverage", low=LOW, high=HIGH)
    )
    expected = {model: compute_coverage(frame, model) for model in "ab"}
    assert dict(table.rows()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": "coverage", "low": "a_low", "high": "a_high"},
        {"metrics": "coverage", "low": LOW, "high": "a_high"},
        {"metrics": fx.metric("coverage", low="a_low", high="a_high")},
    ],
)
def test_shared_limits_raise_for_multiple_models(backend, frame, options):
    for method in (backend(frame).fit.summary, backend(frame).fit.moments):
        with pytest.raises(TypeError, match=r"\['a', 'b'\] has its own interval"):
            method("y", ["a", "b"], **options)


def test_shared_limits_raise_for_custom_interval_metric(frame, isolated_registry):
    fx.register_metric("miss", loss=lambda truth, low, high: (truth < low) | (truth > high))
    with pytest.raises(TypeError, match="its own interval"):
        frame.fit.summary("y", ["a", "b"], metrics="miss", low="a_low", high="a_high")


@pytest.mark.parametrize("rows", ["common", "each"])
def test_missing_limits_match_long_data(frame, rows):
    frame = frame.with_columns(b_low=pl.when(pl.col("row") > 20).then("b_low"))
    options = {"metrics": ["n", "coverage"], "by": "g", "rows": rows, "totals": True}
    actual = frame.fit.summary("y", ["a", "b"], low=LOW, high=HIGH, **options)
    expected = to_long(frame).fit.summary(
        "y", "pred", model="who", on="row", low="low", high="high", **options
    )
    assert_frame_equal(actual.cast({"model": pl.String}), expected)
    a_rows = frame[21:] if rows == "common" else frame
    assert actual["coverage"][-2] == pytest.approx(compute_coverage(a_rows, "a"))


@pytest.mark.parametrize("layout", [{}, {"totals": "rollup"}, {"ci": 0.9, "resamples": 50}])
def test_predictor_counts_match_single_model_calls(backend, frame, layout):
    options = {"by": "g", "metrics": PENALIZED_METRICS, **layout}
    fit, long_fit = backend(frame).fit, backend(to_long(frame)).fit
    wide = fit.summary("y", ["a", "b"], n_predictors=PREDICTOR_COUNTS, **options)
    long = long_fit.summary(
        "y", "pred", model="who", on="row", n_predictors=PREDICTOR_COUNTS, **options
    )
    for model, count in PREDICTOR_COUNTS.items():
        expected = backend.to_polars(fit.summary("y", model, n_predictors=count, **options))
        for table in (wide, long):
            assert_frame_equal(select_model(backend.to_polars(table), model), expected)


def test_loss_option_by_model_across_units(frame):
    quantiles = {"a": 0.1, "b": 0.9}
    table = frame.fit.summary("y", ["a", "b"], metrics="pinball", quantile=quantiles, across="g")
    errors = {model: (frame["y"] - frame[model]).to_numpy() for model in "ab"}
    expected = [np.maximum(q * errors[m], (q - 1) * errors[m]).mean() for m, q in quantiles.items()]
    assert table["pinball"].to_list() == pytest.approx(expected)


def test_single_prediction_selects_entry_by_name(frame):
    expected = fx.aic(frame["y"], frame["b"], n_predictors=7)
    options = {"n_predictors": PREDICTOR_COUNTS}
    actual = [
        frame.fit.aic("y", "b", **options),
        frame.select(pl.col("y").fit.aic("b", **options)).item(),
        frame.select(fx.summary("y", "b", metrics="aic", **options)).item()["aic"],
        frame["y"].fit.aic(frame["b"], **options),
        frame.fit.expanding("y", "b", metrics="aic", **options)["aic"][-1],
    ]
    assert actual == pytest.approx([expected] * 5)
    with pytest.raises(TypeError, match="prediction has no name"):
        fx.aic(frame["y"], frame["b"].to_numpy(), **options)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 1}, "no entry for model 'b'"),
        ({"a": 1, "b": 2, "c": 3}, r"entries for \['c'\]"),
        ({"a": 1, "b": -2}, "whole number"),
        ({}, "empty mapping"),
    ],
)
def test_invalid_option_mapping_raises(backend, frame, counts, message):
    with pytest.raises(ValueError, match=message):
        backend(frame).fit.aic("y", ["a", "b"], n_predictors=counts)


def test_custom_formula_receives_mapping_option_unchanged(frame, isolated_registry):
    fx.register_metric("cost", formula=lambda m, prices: m.n * prices["row"])
    assert frame.fit.summary("y", "a", metrics="cost", prices={"row": 2}).item() == 120


def test_state_keeps_limits_by_model(frame, tmp_path):
    options = {"metrics": "coverage", "low": LOW, "high": HIGH}
    state = fx.moments([frame[:20], frame[20:40]], "y", {"a": "a", "b": "b"}, **options)
    state.write_parquet(tmp_path / "state.parquet")
    state = fx.read_moments(tmp_path / "state.parquet")
    total = state + frame[40:].fit.moments("y", ["a", "b"], **options)
    table = total.summary(metrics=["coverage", "adj_r2"], n_predictors=PREDICTOR_COUNTS)
    assert table["coverage"].to_list() == pytest.approx([compute_coverage(frame, m) for m in "ab"])
    expected = [frame.fit.adj_r2("y", m, n_predictors=PREDICTOR_COUNTS[m]) for m in "ab"]
    assert table["adj_r2"].to_list() == pytest.approx(expected)
    swapped = options | {"low": {"a": "b_low", "b": "a_low"}}
    with pytest.raises(ValueError, match="do not match"):
        state + frame.fit.moments("y", ["a", "b"], **swapped)


def test_compare_reads_auxiliary_column_of_each_model(frame, isolated_registry):
    fx.register_metric("capped", loss=lambda truth, pred, cap: abs(truth - np.minimum(pred, cap)))
    caps = {"a": "b_high", "b": "a_high"}
    actual = frame.fit.compare("y", "a", baseline="b", metric="capped", cap=caps, cluster="row")
    capped = frame.with_columns(pl.min_horizontal(model, cap) for model, cap in caps.items())
    expected = capped.fit.compare("y", "a", baseline="b", metric="mae", cluster="row")
    assert_frame_equal(actual, expected)
    long_options = {"model": "who", "on": "row", "candidate": "a", "baseline": "b"}
    with pytest.raises(ValueError, match="`cap` differs between the models"):
        to_long(frame).fit.compare("y", "pred", metric="capped", cap="high", **long_options)
    with pytest.raises(ValueError, match="cap differs between the models"):
        to_long(frame).fit.report("y", "pred", metric="capped", cap="high", **long_options)


def test_chart_reads_limits_of_each_model(frame):
    options = {"by": "g", "metric": "coverage", "ci": None}
    chart = frame.fit.plot.segments("y", {"a": "a", "b": "b"}, low=LOW, high=HIGH, **options)
    rows = [row for rows in chart.to_dict()["datasets"].values() for row in rows]
    actual = {round(row["value"], 4) for row in rows if "value" in row}
    parts = frame.partition_by("g")
    assert actual == {round(compute_coverage(part, m), 4) for part in parts for m in "ab"}
    with pytest.raises(TypeError, match=r"\['a', 'b'\] has its own interval"):
        frame.fit.plot.segments("y", ["a", "b"], low="a_low", high="a_high", **options)


def test_state_stores_option_by_model(frame, tmp_path):
    options = {"metrics": "aic", "n_predictors": PREDICTOR_COUNTS}
    expected = [frame.fit.aic("y", m, n_predictors=PREDICTOR_COUNTS[m]) for m in "ab"]
    frame.fit.moments("y", ["a", "b"], **options).write_parquet(tmp_path / "state.parquet")
    state = fx.read_moments(tmp_path / "state.parquet")
    assert state.summary(metrics="aic")["aic"].to_list() == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"entries for \['c'\]"):
        state.summary(n_predictors=PREDICTOR_COUNTS | {"c": 1})
    single = frame.fit.moments("y", "b", **options)
    assert single.summary(metrics="aic").item() == pytest.approx(expected[1])


@pytest.mark.parametrize(
    ("metric", "option", "values"),
    [("aic", "n_predictors", PREDICTOR_COUNTS), ("pinball", "quantile", {"a": 0.1, "b": 0.9})],
)
def test_compare_uses_option_of_each_model(frame, metric, option, values):
    options = {"baseline": "b", "metric": metric, option: values}
    wide = frame.fit.compare("y", "a", **options)
    long = to_long(frame).fit.compare("y", "pred", model="who", on="row", candidate="a", **options)
    expected = [
        frame.fit.summary("y", m, metrics=metric, **{option: values[m]}).item() for m in "ab"
    ]
    assert list(wide.select("value", "baseline").row(0)) == pytest.approx(expected)
    assert_frame_equal(long, wide)


def test_report_ranks_by_option_of_each_model(frame):
    # The two predictions are equal, so only the penalty can separate them.
    models, counts = {"small": "a", "large": "a"}, {"small": 1, "large": 40}
    page = frame.fit.report("y", models, by="g", metric="aic", n_predictors=counts)._repr_html_()
    for count in counts.values():
        assert format_number(frame.fit.aic("y", "a", n_predictors=count)) in page


def test_dask_matches_pandas(frame):
    dd = pytest.importorskip("dask.dataframe")
    pytest.importorskip("fitexpr.dask")
    models, data = {"a": "b", "b": "a"}, frame.to_pandas()
    options = {"by": "g", "metrics": ["aic", "coverage"], "low": LOW, "high": HIGH}
    options["n_predictors"] = PREDICTOR_COUNTS
    actual = dd.from_pandas(data, npartitions=3).fit.summary("y", models, **options)
    expected = data.fit.summary("y", models, **options)
    np.testing.assert_allclose(actual.compute(scheduler="synchronous"), expected)
