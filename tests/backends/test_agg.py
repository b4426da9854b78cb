"""`fit.agg` and eager polars group-bys, against each library's native aggregation."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import force_batches

import fitexpr as fx
from fitexpr.aggregation import operations

rng = np.random.default_rng(5)
ROW_COUNT = 90
DATA = pl.DataFrame(
    {
        "g": rng.choice(["c", "a", "b", None], ROW_COUNT).tolist(),
        "k": rng.integers(0, 2, ROW_COUNT),
        "y": rng.gamma(3, 2, ROW_COUNT),
        "p": np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.gamma(3, 2, ROW_COUNT)),
        "q": rng.gamma(3, 2, ROW_COUNT),
        "w": rng.random(ROW_COUNT),
    }
)
Y = pl.col("y")
AGGREGATIONS = {
    "r2": fx.r2("y", "p"),
    "total": Y.sum(),
    "p90": Y.fit.pinball("q", quantile=0.9),
    "count": fx.n("y", "p").alias("other").alias("another"),
    "sst": fx.sst("y"),
    "weighted": fx.rmse("y", "p", weights="w"),
    "strict": fx.mae("y", "p", missing="propagate"),
    "by_q": fx.mase("y", "p", scale="q"),
    "by_w": fx.mase("y", "p", scale="w"),
    "by_two": fx.mase("y", "p", scale=2),
    "median": fx.median_ae("y", "p"),
    "median_q": fx.median_ae("y", "q"),
    "doubled": fx.mae(Y * 2, "p"),
    "lagged": fx.mae("y", Y.shift()),
    "last_rows": fx.mae(Y.tail(3), pl.col("q").tail(3)),
    "of_means": fx.n(Y.mean(), pl.col("q").mean()),
    "rounded": fx.rmse("y", "p").round(1),
    "negated": -fx.rmse("y", "p"),
    "unpickled": pickle.loads(pickle.dumps(fx.mae("y", "q"))),
}


def aggregate_with_polars(by, *unnamed, **named):
    if not by:
        return DATA.select(*unnamed, **named)
    return DATA.group_by(by).agg(*unnamed, **named).sort(by, nulls_last=True)


@pytest.mark.parametrize(
    ("by", "names"),
    [
        ([], list(AGGREGATIONS)),
        (["k", "g"], list(AGGREGATIONS)),
        ([], ["r2", "p90", "by_q"]),
        (["g"], ["r2", "p90", "by_q"]),
        ([], ["total"]),
        (["g"], ["total"]),
    ],
    ids=lambda values: str(len(values)),
)
def test_agg_matches_native_polars_agg(backend, by, names, monkeypatch):
    force_batches(monkeypatch, 40)
    named = {name: AGGREGATIONS[name] for name in names}
    actual = backend.to_polars(backend(DATA).fit.agg(by=by, **named))
    assert_frame_equal(actual, aggregate_with_polars(by, **named), rel_tol=1e-11)


def test_metric_expressions_with_same_inputs_share_kernel_pass(backend, monkeypatch):
    output_counts, accumulate_together = [], operations.accumulate_states_in_one_pass

    def record_passes(inputs_and_requests, groups):
        output_counts[:] = [len(request.outputs) for _, request in inputs_and_requests]
        return accumulate_together(inputs_and_requests, groups)

    monkeypatch.setattr(operations, "accumulate_states_in_one_pass", record_passes)
    names = ["r2", "count", "by_q", "p90", "weighted", "lagged", "negated"]
    backend.to_polars(backend(DATA).fit.agg(by="g", **{name: AGGREGATIONS[name] for name in names}))
    assert output_counts == [3, 1, 1]


def test_metric_expression_keeps_kernel_precision_at_large_offset(backend):
    data = pl.DataFrame({"g": 1, "y": 1e12 + np.arange(3000.0) % 3})
    assert backend.to_polars(backend(data).fit.agg(fx.sst("y"), by="g")).row(0) == (1, 2000)


def test_unnamed_expressions_keep_output_names(backend):
    unnamed = [fx.r2("y", "p"), fx.mae("y", "p").alias("^custom$"), pl.col("w").max()]
    actual = backend.to_polars(backend(DATA).fit.agg(unnamed[0], unnamed[1:], by="k", n=pl.len()))
    assert actual.columns == ["k", "r2", "^custom$", "w", "n"]


@pytest.mark.parametrize("frame", [DATA, DATA.lazy()], ids=["eager", "lazy"])
def test_agg_accepts_structs_selectors_and_expression_keys(frame):
    unnamed = (
        fx.summary("y", "p", metrics=["n", "mase"], scale="q", prefix="a_"),
        cs.numeric().max(),
    )
    actual = frame.fit.agg(*unnamed, by=["k", (Y > 5).alias("high")]).lazy().collect()
    expected = DATA.group_by("k", high=Y > 5).agg(*unnamed).sort("k", "high")
    assert_frame_equal(actual, expected)


def test_agg_joins_on_float_series_key_with_nan_and_signed_zero():
    keys = pl.Series("f", rng.choice([0.0, -0.0, np.nan, 2.0], ROW_COUNT)).scatter(0, None)
    actual = DATA.fit.agg(fx.n("y"), pl.len(), by=keys)
    assert actual["n"].to_list() == actual["len"].to_list()
    assert actual.height == 4


def test_pandas_named_aggregations_combine_with_metrics():
    df = DATA.to_pandas()
    actual = df.fit.agg(by="g", total=("y", "sum"), n=fx.n("y"), top=pd.NamedAgg("q", "max"))
    expected = df.groupby("g", dropna=False).agg(
        total=("y", "sum"), n=("y", "count"), top=("q", "max")
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert df.fit.agg(total=("k", "sum"), n=fx.n("y")).to_numpy().tolist() == [
        [df["k"].sum(), ROW_COUNT]
    ]


def test_agg_on_empty_frame(backend):
    df, named = backend(DATA.clear()), {"n": fx.n("y", "p"), "total": Y.sum()}
    assert backend.to_polars(df.fit.agg(by="k", **named)).shape == (0, 3)
    assert backend.to_polars(df.fit.agg(**named)).rows() == [(0, 0)]


@pytest.mark.parametrize(
    ("unnamed", "named", "error", "message"),
    [
        ([], {}, TypeError, "agg needs"),
        (["g"], {}, TypeError, "keys go in by="),
        ([fx.r2("y", "p"), fx.r2("y", "q")], {}, ValueError, "'r2' occurs twice"),
        ([], {"k": fx.r2("y", "p")}, ValueError, "'k' occurs twice"),
        ([fx.r2("y", "g")], {}, TypeError, "must hold numbers"),
    ],
)
def test_invalid_aggregation_raises(backend, unnamed, named, error, message):
    with pytest.raises(error, match=message):
        backend(DATA).fit.agg(*unnamed, by="k", **named)


def test_polars_aggregates_respect_pandas_category_order():
    df = pd.DataFrame({"k": pd.Categorical(["low", "high"], ["low", "high"], ordered=True)})
    table = df.fit.agg(
        named=pl.col("k").max(), selected=cs.starts_with("k").max(), native=("k", "max")
    )
    assert table.to_numpy().tolist() == [["high"] * 3]


@pytest.fixture
def df():
    return pd.DataFrame({"store": list("aaabb"), "y": [1, 2, 3, 0, 2], "pred": [1, 2, 4, 0, 2]})


def test_pandas_agg_accepts_any_polars_aggregate(df):
    result = df.groupby("store").fit.agg(
        total=pd.NamedAgg("y", "sum"), name=pl.col("store").last().str.to_uppercase(), rows=pl.len()
    )
    assert result.to_dict("list") == {"total": [6, 2], "name": ["A", "B"], "rows": [3, 2]}


@pytest.mark.parametrize(
    "aggregate",
    [
        pl.sum_horizontal(pl.col(pl.Float64)).sum(),
        pl.sum_horizontal(pl.col(pl.Int64)).sum(),
        pl.sum_horizontal(pl.col("^[gyz]$")).sum(),
        pl.sum_horizontal(pl.col("g", "y")).sum(),
        pl.sum_horizontal(cs.numeric() - cs.by_name("y")).sum() + pl.col("g").sum(),
        pl.sum_horizontal(pl.all().is_not_null()).sum(),
        pl.sum_horizontal(pl.exclude("y").count()),
        pl.sum_horizontal(cs.string().str.len_chars()).sum(),
        cs.categorical().n_unique(),
        pl.nth(0).sum(),
        pl.nth(2).sum(),
        pl.last().sum(),
        fx.n(pl.nth(1), pl.last(), weights=pl.nth(2)),
    ],
    ids=range(13),
)
def test_selector_on_pandas_matches_polars(aggregate):
    data = pl.DataFrame(
        {
            "g": [2, 1, 2, None],
            "y": [1.0, 2, 4, 8],
            "k": [100, 200, 400, 800],
            "text": ["a", "bb", None, "c"],
            "kind": pl.Series(list("uuvw"), dtype=pl.Categorical),
            "z": [10.0, 20, 40, 80],
        }
    )
    expected = data.drop_nulls("g").group_by("g").agg(a=aggregate).sort("g")["a"].to_list()
    df = data.to_pandas().astype({"g": "Int64"})
    assert df.groupby("g").fit.agg(a=aggregate, b=pl.col("y").sum())["a"].tolist() == expected
    df["g"] = pd.Categorical(df["g"], [1, 2, 3])
    assert df.groupby("g", observed=False).fit.agg(a=aggregate)["a"].tolist() == [*expected, 0]


def test_selector_converts_only_matched_columns(df):
    df["mixed"] = [1, "a", None, (), 2.0]
    df["month"] = pd.period_range("2026", periods=5, freq="M")
    df[7] = 100
    total = pl.sum_horizontal(cs.integer()).sum()
    assert df.groupby("store").fit.agg(a=total)["a"].tolist() == [313, 204]
    assert df.groupby("store")[["y"]].fit.agg(a=total)["a"].tolist() == [6, 2]
    by_level = df.set_index("pred").groupby("store").fit.agg(a=total - pl.col("pred").sum())
    assert by_level["a"].tolist() == [299, 200]
    with pytest.raises(ValueError, match="'y' occurs twice"):
        df.rename(columns={"pred": "y"}).groupby("store").fit.agg(a=total)


GROUP_BYS = {
    "name": lambda **options: DATA.group_by("g", **options),
    "list": lambda **options: DATA.group_by(["k", "g"], **options),
    "selector": lambda **options: DATA.group_by(cs.string(), **options),
    "named": lambda **options: DATA.group_by("g", high=Y > 5, **options),
    "having": lambda **options: DATA.group_by("g", "k", **options).having(
        pl.len() > 10, Y.max() > 9
    ),
}


@pytest.mark.filterwarnings("ignore:`having` is considered unstable")
@pytest.mark.parametrize("make_group_by", GROUP_BYS.values(), ids=GROUP_BYS)
def test_polars_group_by_keeps_its_groups_and_order(make_group_by):
    ordered = make_group_by(maintain_order=True)
    expected = ordered.agg(**AGGREGATIONS)
    keys = expected.columns[: -len(AGGREGATIONS)]
    assert_frame_equal(ordered.fit.agg(**AGGREGATIONS), expected)
    assert_frame_equal(
        make_group_by().fit.agg(**AGGREGATIONS), expected.sort(keys, nulls_last=True)
    )
    assert_frame_equal(ordered.fit.r2("y", "p"), expected.select(*keys, "r2"))
    lagged = ordered.fit.summary("y", Y.shift(), metrics=fx.metric("mae", alias="lagged"))
    assert_frame_equal(lagged, expected.select(*keys, "lagged"))
    for table in (ordered.fit.ols("y", "q").summary(), ordered.fit.anova("y", pl.col("w") > 0.5)):
        assert_frame_equal(table.select(*keys, "sst"), expected.select(*keys, "sst"))


def test_every_method_uses_group_by_keys():
    grouped = DATA.group_by("g").fit
    assert_frame_equal(
        grouped.rolling("y", "p", window=3), DATA.fit.rolling("y", "p", window=3, by="g")
    )
    assert_frame_equal(grouped.moments("y", "p").summary(), DATA.fit.summary("y", "p", by="g"))
    assert grouped.ols("y", "q").predict(DATA).equals(DATA.fit.ols("y", "q", by="g").predict())
    assert (
        grouped.plot.squares("y", "p").to_json()
        == DATA.fit.plot.squares("y", "p", by="g").to_json()
    )
    with pytest.raises(TypeError, match="already has its keys"):
        grouped.r2("y", "p", by="k")
    with pytest.raises(TypeError, match="search the frame itself"):
        grouped.worst_segments("y", "p", features="k")


def test_subtotals_follow_maintain_order():
    table = DATA.group_by("g", maintain_order=True).fit.summary("y", "p", totals=True)
    assert table["g"].to_list() == [*DATA["g"].unique(maintain_order=True), None]
