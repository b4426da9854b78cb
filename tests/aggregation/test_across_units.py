"""Metrics that are computed per unit and then combined."""

from math import sqrt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from support.interfaces import force_batches, make_frame, to_pandas
from utilsforecast import losses

import fitexpr as fx

rng = np.random.default_rng(6)
PANEL = pl.DataFrame({"series": np.repeat(np.arange(30), 40), "day": np.tile(np.arange(40), 30)})
PANEL = PANEL.with_columns(
    y=rng.poisson(1 + PANEL["series"].to_numpy()).astype(float), g=pl.col("series") % 2
)
PANEL = PANEL.with_columns(
    **{
        name: pl.col("y") + rng.normal(0, sd, len(PANEL)) for name, sd in {"p": 2, "q": 2.2}.items()
    },
    revenue=pl.col("series") + 1,
).sample(fraction=1, shuffle=True, seed=0)
TRAIN, TEST = PANEL.filter(pl.col("day") < 30), PANEL.filter(pl.col("day") >= 30)
MODELS = ["p", "q"]


def compute_utilsforecast_scores(name):
    columns = {"id_col": "series", "time_col": "day", "train_df": TRAIN.sort("series", "day")}
    return getattr(losses, name)(TEST, MODELS, 7, **columns).sort("series")[MODELS].to_numpy()


@pytest.mark.parametrize("scale_backend", ["polars", "lazy", "pandas"])
def test_scaled_errors_across_series_match_utilsforecast(backend, scale_backend, monkeypatch):
    force_batches(monkeypatch, 70)
    train = {"polars": TRAIN, "lazy": TRAIN.lazy(), "pandas": to_pandas(TRAIN)}[scale_backend]
    scales = train.fit.naive_scale("y", by="series", on="day", season=7)
    options = {"metrics": ["mase", "rmsse"], "scale": scales, "across": "series"}
    table = backend.to_polars(
        backend(TEST).fit.summary("y", MODELS, across_weights="revenue", **options)
    )
    medians = backend.to_polars(backend(TEST).fit.summary("y", MODELS, combine="median", **options))
    assert (
        table.columns == "model mase mase_rank rmsse rmsse_rank n_units n_units_undefined".split()
    )
    for name in ("mase", "rmsse"):
        unit_scores, revenue = compute_utilsforecast_scores(name), np.arange(1, 31)
        assert table[name].to_list() == pytest.approx(np.average(unit_scores, 0, revenue))
        assert medians[name].to_list() == pytest.approx(np.median(unit_scores, 0))
        ranks = stats.rankdata(unit_scores, axis=1)
        assert table[f"{name}_rank"].to_list() == pytest.approx(np.average(ranks, 0, revenue))
    assert table["n_units", "n_units_undefined"].rows() == [(30, 0)] * 2


def test_scale_table_matches_joined_scale_column(tmp_path):
    scales = TRAIN.fit.naive_scale("y", by=["g", "series"], on="day")
    joined = TEST.join(scales, on=["g", "series"], maintain_order="left")
    TEST.fit.moments("y", "p", by="series", metrics="rmsse", scale=scales).write_parquet(
        tmp_path / "s"
    )
    actual = fx.read_moments(tmp_path / "s").summary(metrics="rmsse", across="series")
    assert_frame_equal(
        actual, joined.fit.summary("y", "p", metrics="rmsse", scale="rmse", across="series")
    )
    for call in (
        lambda df, scale: (
            df.lazy().fit.rolling("y", "p", window=3, metrics="mase", scale=scale).collect()
        ),
        lambda df, scale: df.fit.compare("y", "p", baseline="q", metric="mase", scale=scale),
        lambda df, scale: pl.select(
            pl.lit(df.fit.plot.segments("y", "p", metric="mase", scale=scale).to_json())
        ),
    ):
        assert_frame_equal(call(TEST, scales), call(joined, "mae"))


UNITS = make_frame(
    u=[1, 1, 2, 2, 3, 3], y=[1, 3, 5, 5, 0, 2], p=[1, 1, 5, 8, 0, 2], q=[3, 3, 5, 6, None, None]
)


def test_unit_undefined_for_one_model_is_dropped_for_all(backend):
    def summarize_units(data, *pred, **options):
        return backend.to_polars(backend(data).fit.summary("y", *pred, across="u", **options))

    common = summarize_units(UNITS, MODELS, metrics=["n", "mae"])
    assert common.rows() == [("p", 4, 1.25, 1.75, 2, 1), ("q", 4, 0.75, 1.25, 2, 1)]
    per_model = summarize_units(UNITS, MODELS, metrics="mae", rows="each")
    assert per_model.rows() == [("p", pytest.approx(2.5 / 3), 1.75, 3, 0), ("q", 0.75, 1.25, 2, 1)]
    long = UNITS.with_row_index().unpivot(MODELS, index=["index", "u", "y"]).drop_nulls()
    assert_frame_equal(
        summarize_units(long, "value", metrics=["n", "mae"], model="variable", on="index"), common
    )
    with_absent = summarize_units(
        UNITS.with_columns(z=pl.lit(None, float)), [*MODELS, "z"], metrics=["n", "mae"]
    )
    assert with_absent.rows() == [*common.rows(), ("z", 0, None, None, 0, 3)]


def test_each_metric_uses_units_where_it_is_defined():
    table = UNITS.fit.summary("y", "p", metrics=["rmse", "r2"], across="u")
    assert table.row(0) == pytest.approx(((sqrt(2) + sqrt(4.5)) / 3, 0, 2, 1))


def test_across_weights_are_applied_and_validated():
    def compute_row(weights):
        return UNITS.fit.summary(
            "y", "p", metrics=["n", "mae"], across="u", across_weights=weights
        ).row(0)

    assert compute_row(pl.col("y").sum()) == (6, 19 / 16, 3, 0)
    assert compute_row(pl.Series([1, None, 0, 0, None, None])) == (4, 1, 1, 1)
    with pytest.raises(ValueError, match=r"one value in each unit, but u=1\.0 has 1 and 3"):
        compute_row("y")
    with pytest.raises(ValueError, match="across_weights must be finite and not negative"):
        compute_row(-pl.col("u"))


def test_across_combines_with_subtotals_and_slices(backend):
    def summarize_units(data, **options):
        return backend.to_polars(
            backend(data).fit.summary("y", MODELS, metrics="rmse", across="day", **options)
        )

    actual = summarize_units(TEST, by="g", totals=True, slices=[fx.bins("series", [9])])
    assert_frame_equal(
        actual.filter(g=1, segment="≤ 9")[:, 3:].drop("pooled"),
        summarize_units(TEST.filter(pl.col("series") <= 9, g=1)),
    )
    assert_frame_equal(
        actual.filter(pooled="g", slice="overall")[:, 3:].drop("pooled"), summarize_units(TEST)
    )


def test_spearman_across_days_matches_scipy(backend):
    table = backend.to_polars(backend(TEST).fit.summary("y", "p", metrics="spearman", across="day"))
    daily = [stats.spearmanr(day["y"], day["p"])[0] for day in TEST.partition_by("day")]
    assert table.row(0) == pytest.approx((np.mean(daily), 10, 0))


@pytest.mark.parametrize(("combine", "metric"), [("mean", "mae"), ("median", "median_ae")])
def test_confidence_intervals_resample_units(combine, metric):
    actual = TEST.fit.summary("y", "p", metrics="rmse", across="series", combine=combine, ci=0.9)
    units = TEST.fit.rmse("y", "p", by="series").with_columns(zero=0)
    assert actual.row(0)[:3] == pytest.approx(
        units.fit.summary("zero", "rmse", metrics=metric, ci=0.9).row(0)
    )
    assert actual["rmse_low"][0] < actual["rmse"][0] < actual["rmse_high"][0]


def test_empty_frame_has_no_units(backend):
    table = backend.to_polars(
        backend(UNITS.clear()).fit.summary("y", "p", metrics="mae", across="u", across_weights="u")
    )
    assert table.rows() == [(None, 0, 0)]


def test_scores_that_differ_by_rounding_have_equal_ranks():
    data = make_frame(u=[1] * 6, y=[0, 0, 0, 1, 1, 1], a=[0.1] * 6, b=[0.3] * 6, c=[0.7] * 6)
    assert (
        data.fit.summary("y", list("abc"), metrics="mae", across="u")["mae_rank"].to_list()
        == [2] * 3
    )


def test_unit_with_zero_total_weight_is_not_counted():
    table = UNITS.fit.summary("y", "p", metrics="mae", weights=pl.col("u") > 1, across="u")
    assert table.rows() == [(0.75, 2, 0)]
