"""Several groupings in one table, and bins as keys."""

import pickle
from datetime import date
from math import nan

import numpy as np
import polars as pl
import pytest
from fairlearn.metrics import MetricFrame
from polars.testing import assert_frame_equal
from sklearn.metrics import mean_absolute_error
from support.interfaces import force_batches

import fitexpr as fx

rng = np.random.default_rng(4)
ROW_COUNT = 400
DATA = pl.DataFrame(
    {
        "g": rng.choice(["b", "a"], ROW_COUNT),
        "cut": pl.Series(rng.choice(["low", "high"], ROW_COUNT), dtype=pl.Enum(["low", "high"])),
        "k": pl.Series(rng.choice([10, 2, None], ROW_COUNT).tolist()),
        "x": np.where(rng.random(ROW_COUNT) < 0.1, nan, rng.normal(size=ROW_COUNT)),
        "y": rng.normal(size=ROW_COUNT),
        "p": rng.normal(size=ROW_COUNT),
        "q": np.where(rng.random(ROW_COUNT) < 0.1, nan, rng.normal(size=ROW_COUNT)),
        "w": rng.random(ROW_COUNT),
    }
)
X_BINS = fx.bins("x", [-0.5, 1])
SLICES = ["k", X_BINS, ("cut", "k")]
SEGMENTS = [
    ("overall", "all"),
    *(("k", k) for k in ("2", "10", "(missing)")),
    *(("x", x) for x in ("≤ -0.5", "(-0.5, 1]", "> 1", "(missing)")),
    *(("cut, k", f"{cut}, {k}") for cut in ("low", "high") for k in ("2", "10", "(missing)")),
]


def test_bins_match_precomputed_key_in_each_method(backend):
    bin_indices = (pl.col("x").fill_nan(None) > -0.5).cast(int) + (pl.col("x") > 1)
    df, precomputed = backend(DATA), backend(DATA.with_columns(x=bin_indices))
    for call in (
        lambda fit, key: fit.ols("y", "p", by=key).summary(),
        lambda fit, key: fit.anova("y", key),
        lambda fit, key: fit.agg(fx.r2("y", "p"), pl.len(), by=key),
        lambda fit, key: fit.rolling("y", "p", window=3, by=key),
    ):
        actual, expected = (
            backend.to_polars(call(*pair)).drop("x", strict=False)
            for pair in [(df.fit, X_BINS), (precomputed.fit, "x")]
        )
        assert_frame_equal(actual, expected)


def test_pickled_model_keeps_quantile_edges():
    model = pickle.loads(pickle.dumps(DATA.fit.ols("y", "p", by=fx.bins("w", 3))))
    assert model.predict(DATA[:2]).to_list() == model.predict(DATA)[:2].to_list()


def test_each_slice_matches_summary_by_its_columns(backend):
    df = backend(DATA)
    options = {"metrics": ["n", "r2", "median_ae", "spearman"], "weights": "w", "ci": 0.9}
    table = backend.to_polars(df.fit.summary("y", ["p", "q"], by="g", slices=SLICES, **options))
    assert table.columns[:4] == ["g", "slice", "segment", "model"]
    assert table.filter(g="a", model="p")["slice", "segment"].rows() == SEGMENTS
    for name, keys in {"overall": [], "k": ["k"], "x": [X_BINS], "cut, k": ["cut", "k"]}.items():
        expected = backend.to_polars(df.fit.summary("y", ["p", "q"], by=["g", *keys], **options))
        assert_frame_equal(table.filter(slice=name)[:, 3:], expected[:, 1 + len(keys) :])


@pytest.mark.filterwarnings("ignore:DataFrameGroupBy.apply operated")  # in fairlearn, on pandas 2
def test_crossed_slice_matches_fairlearn():
    actual = DATA.fit.summary("y", "p", slices=[("g", "cut")], metrics="mae", weights="w")
    peer = MetricFrame(
        metrics=mean_absolute_error,
        y_true=DATA["y"].to_numpy(),
        y_pred=DATA["p"].to_numpy(),
        sensitive_features={name: DATA[name].cast(str).to_list() for name in ("g", "cut")},
        sample_params={"sample_weight": DATA["w"].to_numpy()},
    )
    expected = {", ".join(key): value for key, value in peer.by_group.items()} | {
        "all": peer.overall
    }
    assert dict(actual["segment", "mae"].rows()) == pytest.approx(expected)


def test_segment_labels_are_equal_on_every_backend(backend):
    data = pl.DataFrame(
        {
            "y": 1,
            "flag": [True, False],
            "day": [date(2027, 1, 2), None],
            "single": pl.Series([0.1, nan], dtype=pl.Float32),
            "id": [2**60 + 1, 3],
        }
    )
    table = backend.to_polars(backend(data).fit.summary("y", metrics="n", slices=data.columns[1:]))
    expected = [
        "all",
        "False",
        "True",
        "2027-01-02",
        "(missing)",
        "0.1",
        "(missing)",
        "3",
        str(2**60 + 1),
    ]
    assert table["segment"].to_list() == expected


@pytest.mark.parametrize(
    ("dtype", "texts"),
    [
        (pl.Datetime("ns"), ["1970-01-01", "1970-01-01 00:00:00.000000001"]),
        (
            pl.Datetime("ns", "Europe/Oslo"),
            ["1970-01-01 01:00:00+01:00", "1970-01-01 01:00:00.000000001+01:00"],
        ),
        (pl.Duration("ns"), ["0 days 00:00:00", "0 days 00:00:00.000000001"]),
    ],
)
def test_labels_distinguish_times_one_nanosecond_apart(backend, dtype, texts):
    data = backend(
        pl.DataFrame({"y": [1, 3, 6, 8, 0], "t": pl.Series([0, 0, 1, 1, None]).cast(dtype)})
    )
    table = backend.to_polars(data.fit.summary("y", metrics="n", slices="t"))
    assert table["segment"].to_list() == ["all", *texts, "(missing)"]
    terms = backend.to_polars(data.fit.ols("y ~ C(t)").coefficients())
    assert terms["estimate"].to_list() == pytest.approx([2, 5])


def test_time_of_day_label_has_required_precision():
    data = pl.DataFrame({"y": 1, "t": pl.Series([0, 1, 1000, 10**8]).cast(pl.Time)})
    fractions = ["", ".000000001", ".000001", ".100000"]
    table = data.fit.summary("y", metrics="n", slices="t")
    assert table["segment"].to_list() == ["all", *(f"00:00:00{fraction}" for fraction in fractions)]


@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_slices_match_when_streamed_merged_and_stored(library, tmp_path, monkeypatch):
    force_batches(monkeypatch, 90)
    data, options = DATA.sort("k", "x", descending=True), {"by": "g", "slices": SLICES}
    expected = data.fit.summary("y", ["p", "q"], totals=True, **options)
    assert_frame_equal(
        data.lazy().fit.summary("y", ["p", "q"], totals=True, **options).collect(), expected
    )
    parts = [part if library == "polars" else part.to_pandas() for part in data.iter_slices(150)]
    parts[0].fit.moments("y", ["p", "q"], **options).write_parquet(tmp_path / "first")
    state = fx.read_moments(tmp_path / "first", host="polars") + fx.moments(
        parts[1:], "y", ["p", "q"], **options
    )
    assert_frame_equal(state.summary(totals=True), expected)
    assert_frame_equal(state.summary(by=[]), data.fit.summary("y", ["p", "q"], slices=SLICES))
    assert_frame_equal(state.summary(by=[]), expected.filter(pooled="g").drop("g", "pooled"))


def test_adding_states_with_different_slices_raises():
    states = [
        DATA.fit.moments("y", "p", slices=s) for s in ([X_BINS], [fx.bins("x", [0])], ["x"], None)
    ]
    for other in states[1:]:
        with pytest.raises(ValueError, match="do not match"):
            states[0] + other


def test_slices_of_pandas_groupby_skip_missing_keys():
    df = DATA.to_pandas()
    actual = df.groupby("k").fit.summary("y", "p", slices=["x", "g"], metrics="n")
    assert actual.groupby("slice")["n"].sum().to_list() == [df["k"].count()] * 3


def test_empty_frame_has_only_overall_slice(backend):
    table = backend.to_polars(
        backend(DATA.clear()).fit.summary("y", "p", slices=["g", fx.bins("x", 3)], metrics="n")
    )
    assert table.rows() == [("overall", "all", 0)]


def test_invalid_slices_raise():
    for slices, error, message in [
        ([], ValueError, "empty"),
        (["x", X_BINS], ValueError, "'x' occurs twice"),
        ([fx.bins("g", 2)], TypeError, "numbers"),
    ]:
        with pytest.raises(error, match=message):
            DATA.fit.summary("y", "p", slices=slices)
    with pytest.raises(TypeError, match="bins with their edges"):
        fx.moments([DATA], "y", "p", by=fx.bins("x", 3))


def test_gate_distinguishes_overall_row_from_missing_key():
    frame = pl.DataFrame({"g": ["all", None] * 6, "y": range(12), "new": 1, "old": 2})
    table = frame.fit.gate("y", "new", baseline="old", slices="g").table
    assert table.select("slice", "segment").n_unique() == table.height == 3
