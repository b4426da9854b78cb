"""Quantile and interval forecasts."""

from math import inf

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import mean_pinball_loss
from support.interfaces import force_batches, make_frame

import fitexpr as fx

rng = np.random.default_rng(7)
ROW_COUNT, LEVELS = 600, [0.1, 0.25, 0.5, 0.75, 0.9]
Y, W = rng.normal(size=ROW_COUNT).round(1), rng.random(ROW_COUNT)
QUANTILES = {name: np.sort(rng.normal(size=(ROW_COUNT, 5))).round(1) for name in "ab"}
COLUMNS = {name: {level: f"{name}{level}" for level in LEVELS} for name in QUANTILES}
WIDE = pl.DataFrame(
    {"case": np.arange(ROW_COUNT), "g": np.arange(ROW_COUNT) % 3, "y": Y, "w": W}
).with_columns(
    pl.Series(column, QUANTILES[name][:, i])
    for name in QUANTILES
    for i, column in enumerate(COLUMNS[name].values())
)
WIDE_WITH_NULLS = WIDE.with_columns(pl.when(pl.col("case") % 7 > 0).then("b0.75"))


def import_scoringrules():
    return pytest.importorskip("scoringrules", minversion="0.7")  # which needs numpy 2


def to_long(wide):
    long = wide.unpivot(index=["case", "g", "y", "w"], value_name="pred").drop_nulls("pred")
    name = pl.col("variable")
    long = long.with_columns(who=name.str.head(1), level=name.str.tail(-1).cast(pl.Float32))
    return long.sample(fraction=1, shuffle=True, seed=1)


@pytest.mark.parametrize("weights", [None, "w"])
def test_quantile_scores_match_sklearn_and_scoringrules(backend, weights):
    table = backend(WIDE).fit.quantiles("y", COLUMNS["a"], intervals=[0.8], weights=weights)
    actual, q, w = (
        backend.to_polars(table).row(0, named=True),
        QUANTILES["a"],
        W if weights else None,
    )
    pinball = np.mean(
        [mean_pinball_loss(Y, q[:, i], alpha=a, sample_weight=w) for i, a in enumerate(LEVELS)]
    )
    wis = import_scoringrules().crps_quantile(Y, q, np.array(LEVELS))
    components = [actual.pop(name) for name in ("dispersion", "overprediction", "underprediction")]
    assert sum(components) == pytest.approx(actual["wis"])
    assert actual == pytest.approx(
        {
            "n": ROW_COUNT,
            "n_missing": 0,
            "n_crossed": 0,
            "pinball": pinball,
            "wis": np.average(wis, weights=w),
            "coverage_80": np.average((q[:, 0] <= Y) & (q[:, 4] >= Y), weights=w),
            "width_80": np.average(q[:, 4] - q[:, 0], weights=w),
        }
    )


PUBLISHED = {
    ("Cases", "EuroCOVIDhub-ensemble"): (17_900, 10_000, 4240, 3660, 0.391, 0.805),
    ("Cases", "EuroCOVIDhub-baseline"): (28_500, 14_100, 10_300, 4100, 0.328, 0.820),
    ("Deaths", "EuroCOVIDhub-ensemble"): (41.4, 7.14, 4.1, 30.2, 0.875, 1),
    ("Deaths", "epiforecasts-EpiNow2"): (66.6, 18.9, 15.9, 31.9, 0.420, 0.908),
}


def test_covid_forecast_scores_match_published_values(backend, reference_data):
    data = pl.read_csv(
        reference_data / "real" / "scoringutils_covid_quantile_forecasts.csv.gz",
        infer_schema_length=None,
    )
    options = {
        "level": "quantile_level",
        "model": "model",
        "by": "target_type",
        "intervals": [0.5, 0.9],
    }
    options["on"] = ["location", "target_end_date", "horizon"]
    table = backend.to_polars(
        backend(data).fit.quantiles("observed", "predicted", rows="each", **options)
    )
    names = ["wis", "overprediction", "underprediction", "dispersion", "coverage_50", "coverage_90"]
    for (target, model), published in PUBLISHED.items():
        actual = table.filter(target_type=target, model=model)[names].row(0)
        assert tuple(float(f"{value:.3g}") for value in actual) == published
    common = backend.to_polars(backend(data).fit.quantiles("observed", "predicted", **options))
    assert common.drop_nulls("model").filter(target_type="Deaths")["n"].to_list() == [119] * 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": "each"},
        {"weights": "w", "by": "g", "totals": True},
        {"missing": "propagate"},
        {"slices": ["g", fx.bins("w", [0.5])]},
        {"across": "unit", "ci": 0.9},
    ],
    ids="-".join,
)
def test_long_data_matches_wide_data(backend, options, monkeypatch):
    force_batches(monkeypatch, 250)
    units, options = (pl.col("case") % 12).alias("unit"), options | {"intervals": 0.5}
    expected = WIDE_WITH_NULLS.with_columns(units).fit.quantiles("y", COLUMNS, **options)
    wide = backend(WIDE_WITH_NULLS.with_columns(units)).fit.quantiles("y", COLUMNS, **options)
    long = backend(to_long(WIDE_WITH_NULLS).with_columns(units)).fit.quantiles(
        "y", "pred", level="level", model="who", on="case", **options
    )
    for actual in (wide, long):
        assert_frame_equal(backend.to_polars(actual), expected)


def test_long_data_of_one_model_resamples_clusters_like_wide_data():
    options = {"ci": 0.9, "resamples": 50, "cluster": pl.col("case") % 20}
    long = to_long(WIDE).filter(who="a")
    actual = long.fit.quantiles("y", "pred", level="level", on="case", **options)
    assert_frame_equal(actual, WIDE.fit.quantiles("y", COLUMNS["a"], **options))
    with pytest.raises(ValueError, match="'level' differs between the levels"):
        long.fit.quantiles("y", "pred", level="level", on="case", ci=0.9, cluster="level")


def test_case_without_a_level_is_missing_for_every_model():
    table = WIDE_WITH_NULLS.fit.quantiles("y", COLUMNS)
    assert table["n", "n_missing"].rows() == [(514, 86)] * 2
    assert table["wis"][0] == pytest.approx(
        WIDE_WITH_NULLS.drop_nulls().fit.quantiles("y", COLUMNS["a"])["wis"][0]
    )


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_crossed_quantiles_are_counted_and_not_sorted(count):
    q = rng.integers(0, 4, (300, count)) + np.arange(count)
    levels = np.arange(1, count + 1) / (count + 1)
    data = pl.DataFrame(q).with_columns(y=2)
    actual = data.fit.quantiles("y", dict(zip(levels, data.columns, strict=False))).row(
        0, named=True
    )
    assert actual["n_crossed"] == (np.diff(q) < 0).any(axis=1).sum() > 0
    assert actual["pinball"] == pytest.approx(np.mean((2 - q) * (levels - (q > 2))))
    total = actual["dispersion"] + actual["overprediction"] + actual["underprediction"]
    assert total == pytest.approx(actual["wis"])


def test_asymmetric_levels_have_no_wis_components():
    table = make_frame(y=[5], a=[1], b=[7], c=[8]).fit.quantiles(
        "y", {0.9: "c", 0.2: "a", 0.6: "b"}
    )
    assert table.columns == ["n", "n_missing", "n_crossed", "pinball", "wis"]
    assert table["pinball"].item() == pytest.approx((0.8 + 0.8 + 0.3) / 3)


def test_infinite_values_are_not_dropped():
    table = make_frame(y=[1, 1], a=[-inf, 0], b=[inf, 2]).fit.quantiles(
        "y", {0.1: "a", 0.9: "b"}, intervals=0.8
    )
    assert table.select("n", "wis", "coverage_80", "width_80").row(0) == (2, inf, 1, inf)
    assert make_frame(y=[inf], a=[inf]).fit.quantiles("y", {0.5: "a"})["wis"].item() is None


LONG = pl.DataFrame({"case": [1, 1, 2, 2], "level": [0.1, 0.9] * 2, "y": 1, "pred": [0, 2, 0, 3]})


@pytest.mark.parametrize(
    ("pred", "options", "error", "message"),
    [
        ({10: "pred"}, {}, ValueError, "level must be between 0 and 1"),
        ({0: "pred"}, {}, ValueError, "level must be between 0 and 1"),
        ({0.3: "pred", 1 - 0.7: "y"}, {}, ValueError, "0.3 occurs twice"),
        ({}, {}, ValueError, "1 to 1,000 levels"),
        (
            {0.1: "pred", 0.9: "y"},
            {"intervals": [0.9]},
            ValueError,
            "needs the levels 0.05 and 0.95",
        ),
        (
            {0.1: "pred", 0.9: "y"},
            {"intervals": [80]},
            ValueError,
            "interval must be between 0 and 1",
        ),
        ({"a": {0.1: "pred"}, "b": {0.2: "pred"}}, {}, ValueError, "the same levels"),
        ("pred", {}, TypeError, "give the quantiles as a dict"),
        ("pred", {"level": "level"}, TypeError, "needs on="),
        (
            "pred",
            {"level": "level", "on": "case", "by": "level"},
            ValueError,
            "by= differs between the levels",
        ),
        (
            "pred",
            {"level": "level", "on": "case", "slices": fx.bins("pred", [2])},
            ValueError,
            "differs",
        ),
        (
            "pred",
            {"level": "level", "on": "case", "across": fx.bins("pred", [2])},
            ValueError,
            "differs",
        ),
        ("pred", {"level": "pred", "on": "case"}, ValueError, "between 0 and 1"),
        ("pred", {"level": "level", "on": "y"}, ValueError, "0.1 occurs twice in the case y=1"),
        (
            "y",
            {"level": "level", "on": "case", "weights": "pred"},
            ValueError,
            "'pred' differs between the levels",
        ),
        (
            "pred",
            {"level": pl.when(pl.col("pred") < 3).then("level"), "on": "case"},
            ValueError,
            "but no level",
        ),
    ],
)
def test_invalid_forecast_raises(pred, options, error, message):
    with pytest.raises(error, match=message):
        LONG.fit.quantiles("y", pred, **options)


INTERVALS = WIDE[:60].select("y", "w", low="a0.1", high="a0.9")


@pytest.mark.parametrize("weights", [None, "w"])
def test_interval_metrics_match_definitions(interface, weights):
    data = pl.concat([INTERVALS, make_frame(y=[1, None], w=[1, 1], low=[None, 0], high=[2, 2])])
    y, w, low, high = INTERVALS.to_numpy().T
    score = import_scoringrules().interval_score(y, low, high, 0.2)
    for name, options, values in [
        ("coverage", {}, (low <= y) & (y <= high)),
        ("interval_width", {}, high - low),
        ("interval_score", {"level": 0.8}, score),
    ]:
        actual = interface(data, name, low="low", high="high", weights=weights, **options)
        assert actual == pytest.approx(np.average(values, weights=w if weights else None))


def test_intervals_of_models_are_scored_on_common_cases():
    data = make_frame(
        case=[1, 2, 1, 2], who=[1, 1, 2, 2], y=[1, 9] * 2, low=[0, 0, 0, None], high=[2] * 4
    )
    table = data.fit.coverage("y", "low", "high", model="who", on="case")
    assert table["coverage"].to_list() == [1, 1]
