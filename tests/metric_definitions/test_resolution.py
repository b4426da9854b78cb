"""`fx.metric`, and custom losses with auxiliary columns and options."""

from math import sqrt

import numpy as np
import polars as pl
import pytest
from support.interfaces import make_frame

import fitexpr as fx

pytestmark = pytest.mark.usefixtures("isolated_registry")

DATA = make_frame(
    y=[1, 2, 3, 9], p=[2, 2, 6, 4], s1=[2, 2, None, 4], s2=[1, None, None, 5], w=[1, 2, 3, 4]
)
BOUND_METRICS = [
    "n",
    "huber",
    fx.metric("huber", delta=2, alias="huber2"),
    fx.metric("mase", scale="s1"),
    fx.metric("rmsse", scale="s2"),
    fx.metric("mase", scale=0.5, alias="halves"),
    fx.metric("mase", scale=pl.col("s2") * 2, alias="doubled"),
]
EXPECTED = {
    "n": 4,
    "n_mase": 3,
    "n_rmsse": 2,
    "n_halves": 4,
    "n_doubled": 2,
    "huber": (0.5 + 2.5 + 4.5) / 4,
    "huber2": (0.5 + 4 + 8) / 4,
    "mase": (0.5 + 1.25) / 3,
    "rmsse": sqrt(2 / 2),
    "halves": 9 / 4 / 0.5,
    "doubled": 0.5,
}


def summarize_via_file(path, metrics, **keywords):
    halves = (
        part.fit.moments("y", "p", metrics=metrics, **keywords) for part in DATA.iter_slices(2)
    )
    sum(halves).write_parquet(path)
    return fx.read_moments(path).summary(metrics=[getattr(m, "alias", m) for m in metrics])


SUMMARIZERS = {
    "frame": lambda _, metrics, **keywords: DATA.fit.summary("y", "p", metrics=metrics, **keywords),
    "lazy": lambda _, metrics, **keywords: (
        DATA.lazy().fit.summary("y", "p", metrics=metrics, **keywords).collect()
    ),
    "expression": lambda _, metrics, **keywords: DATA.select(
        fx.summary("y", "p", metrics=metrics, **keywords)
    ).unnest("summary"),
    "agg": lambda _, metrics, **keywords: DATA.fit.agg(
        fx.summary("y", "p", metrics=metrics, **keywords)
    ).unnest("summary"),
    "window": lambda _, metrics, **keywords: DATA.fit.expanding(
        "y", "p", metrics=metrics, **keywords
    ).tail(1),
    "subtotal": lambda _, metrics, **keywords: (
        DATA.fit.summary("y", "p", metrics=metrics, by="w", totals=True, **keywords)
        .tail(1)
        .drop("w", "pooled")
    ),
    "stored": summarize_via_file,
}


@pytest.fixture(params=SUMMARIZERS)
def summarize(request, tmp_path):
    return lambda metrics, **keywords: SUMMARIZERS[request.param](
        tmp_path / "state", metrics, **keywords
    ).row(0, named=True)


def test_bound_metrics_have_separate_options_columns_and_counts(summarize):
    actual = summarize(BOUND_METRICS)
    assert actual == pytest.approx(EXPECTED)
    assert list(actual) == list(EXPECTED)


def test_unset_keywords_come_from_call(summarize):
    metrics = [
        fx.metric("huber", alias="shared"),
        fx.metric("huber", delta=1),
        fx.metric("mase", alias="m"),
    ]
    expected = {"shared": EXPECTED["huber2"], "huber": EXPECTED["huber"], "m": EXPECTED["mase"]}
    assert summarize(metrics, delta=2, scale="s1") == pytest.approx(expected)


def test_custom_loss_reads_auxiliary_columns_and_options(summarize):
    def compute_cost(y, pred, price, floor, scale, over=1, under=2.0):
        return (over * (pred > y) + under * (pred < y)) * price * floor / scale

    fx.register_metric("cost", loss=compute_cost)
    bound = fx.metric("cost", price="s2", under=3, alias="bound")
    actual = summarize(["n", "cost", bound], price="s1", floor="w", scale=2, weights="w")
    assert actual == pytest.approx(
        {"n": 4, "n_cost": 3, "n_bound": 2, "cost": 65 / 7, "bound": 120.5 / 5}
    )


def test_median_and_maximum_skip_rows_without_auxiliary_value():
    def negate_baseline_error(truth, baseline):
        return -abs(truth - baseline)

    fx.register_metric("middle", formula=lambda m: m.median(negate_baseline_error))
    fx.register_metric("top", formula=lambda m: m.largest(negate_baseline_error))
    metrics = [fx.metric(name, baseline="s2") for name in ("middle", "top")]
    assert DATA[1:].fit.summary("y", "p", metrics=metrics).row(0) == (-4, -4)


def test_min_rows_counts_rows_of_each_metric():
    table = DATA.fit.rolling("y", "p", window=2, min_rows=2, metrics=["mae", "mase"], scale="s1")
    assert table.rows() == [(None, None), (0.5, 0.25), (1.5, None), (4, None)]


def test_compare_search_and_plot_accept_bound_metric():
    data, bound = pl.concat([DATA] * 30), fx.metric("huber", delta=2, alias="wide")
    assert (
        data.fit.compare("y", "p", baseline="w", metric=bound)["value"].item() == EXPECTED["huber2"]
    )
    assert data.fit.worst_segments("y", "p", features="w", metric=bound)["error"][0] > 4
    assert data.fit.summary("y", "p", metrics=bound, ci=0.9).columns == [
        "wide",
        "wide_low",
        "wide_high",
    ]
    chart = data.fit.plot.segments("y", "p", metric=fx.metric("mase", scale="s2"), ci=None)
    assert '"value": 1.0' in chart.to_json()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fx.metric("hubre"), ValueError, "did you mean 'huber'"),
        (lambda: fx.metric("mae", weights="w"), TypeError, "holds for all the metrics"),
        (lambda: fx.metric("mae", alias=""), TypeError, "`alias` must be a non-empty string"),
        (
            lambda: fx.summary("y", "p", metrics=fx.metric("huber", detla=2)),
            TypeError,
            "did you mean 'delta'",
        ),
        (
            lambda: fx.summary("y", "p", metrics=fx.metric("mae", scale="s")),
            TypeError,
            "keyword of mae",
        ),
        (
            lambda: fx.summary("y", "p", metrics=["huber", fx.metric("huber", delta=2)]),
            ValueError,
            "alias",
        ),
        (
            lambda: fx.summary("y", "p", metrics=fx.metric("huber", delta=2), delta=3),
            TypeError,
            "has its own",
        ),
        (
            lambda: fx.summary("y", "p", metrics=fx.metric("mase", scale="a"), scale="b"),
            TypeError,
            "has its own",
        ),
    ],
)
def test_invalid_bound_metric_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tweedie_deviance", {"power": 1.5}),
        ("d2_tweedie", {"power": 1.5}),
        ("nrmse", {"normalizer": "sd"}),
        ("mse", {"divisor": "n"}),
        ("aic", {"n_predictors": 2}),
    ],
)
def test_state_reuses_options_passed_to_moments(name, options, tmp_path):
    actual = summarize_via_file(tmp_path / "state", [name], weights="w", **options).item()
    assert actual == pytest.approx(getattr(DATA.fit, name)("y", "p", weights="w", **options))


def test_states_with_different_options_or_expressions_do_not_add():
    def compute_state(pred="p", **keywords):
        return DATA.fit.moments("y", pred, **keywords)

    doubled, y = 2 * pl.col("p"), pl.col("y")
    for left, right in [
        (
            compute_state(metrics="nrmse", normalizer="sd"),
            compute_state(metrics="nrmse", normalizer="mean"),
        ),
        (compute_state(), compute_state(pl.col("p").log())),
        (compute_state(doubled), compute_state(2 * pl.col("w"))),
        (compute_state(by=y // 2), compute_state(by=y // 4)),
    ]:
        with pytest.raises(ValueError, match="do not match"):
            left + right
    assert (
        len(compute_state(doubled) + compute_state(doubled))
        == len(compute_state() + compute_state(doubled.alias("p")))
        == 1
    )


def test_state_remembers_column_and_options_of_each_metric():
    metrics = [
        fx.metric("mase", scale=pl.col("s1") * 2),
        fx.metric("huber", delta=2, alias="bound"),
        "huber",
    ]
    state = DATA.fit.moments("y", "p", metrics=metrics, delta=1)
    expected = EXPECTED["mase"] / 2, EXPECTED["huber2"], EXPECTED["huber"]
    assert state.summary(metrics=[metrics[0], "bound", "huber"], delta=1).row(0) == pytest.approx(
        expected
    )
    for other in (pl.col("s1") * 4, DATA["s1"]):
        with pytest.raises(ValueError, match="may have kept another"):
            state.summary(metrics=fx.metric("mase", scale=other))


def test_option_shadowed_by_method_keyword_requires_bound_metric():
    fx.register_metric("near", loss=lambda y, pred, level=1: np.round((pred - y) / 3, level))
    assert DATA.fit.summary("y", "p", metrics=fx.metric("near", level=0)).item() == -0.25
    with pytest.raises(TypeError, match=r"set this one in fx\.metric"):
        DATA.fit.summary("y", "p", metrics="near", level=0)


def test_alias_does_not_replace_other_columns_or_metrics():
    table = DATA.fit.summary("y", "p", by="w", totals=True, metrics=fx.metric("n", alias="pooled"))
    assert table.row(-1, named=True) == {"w": None, "pooled": "w", "pooled_fit": 4}
    with pytest.raises(ValueError, match="name of another metric"):
        fx.metric("mae", alias="rmse")
