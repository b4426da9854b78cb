"""Metrics' options, auxiliary columns and names: each takes effect, or an error says why not."""

from itertools import cycle
from math import inf, nan

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.interfaces import make_frame

import fitexpr as fx

DATA = make_frame(
    g=[1, 1, 1, 2, 2, 2],
    y=[1, 2, 9, 4, None, 6],
    p=[2, 2, 5, 4, 1, 8],
    s=[2, None, 4, nan, 1, 1],
    w=[49, 1, 5e-324, 3, 1, 0],
)
OPTIONS = {"divisor": "n", "n_predictors": 1, "normalizer": "sd"}
OPTIONS |= {"delta": 2, "quantile": 0.1, "level": 0.5, "power": 1, "scale": "s", "baseline": "s"}
SUMMARIES = {
    "function": lambda **keywords: fx.summary(DATA["y"], DATA["p"], **keywords),
    "expression": lambda **keywords: fx.summary("y", "p", **keywords),
    "frame": lambda **keywords: DATA.fit.summary("y", "p", **keywords),
    "pandas": lambda **keywords: DATA.to_pandas().groupby("g").fit.summary("y", "p", **keywords),
    "window": lambda **keywords: DATA.lazy().fit.expanding("y", "p", **keywords),
    "moments": lambda **keywords: DATA.fit.moments("y", "p", **keywords),
}


def pair_with_summaries(values):
    """Return (summary, value) pairs in which each summary function and each value occurs."""
    assert len(values) >= len(SUMMARIES)
    return list(zip(cycle(SUMMARIES.values()), values, strict=False))


def test_options_fixture_covers_every_option():
    option_names = {option for metric in fx.metrics().values() for option in metric.options}
    assert option_names == set(OPTIONS) - {"scale", "baseline"}


@pytest.mark.parametrize(("summary", "option"), pair_with_summaries(OPTIONS))
def test_unused_option_raises(summary, option):
    with pytest.raises(TypeError, match=f"{option}= is given, but none of these metrics uses it"):
        summary(metrics="mae", **{option: OPTIONS[option]})


def test_state_accepts_n_predictors_in_summary():
    state = DATA.fit.moments("y", "p", metrics="residual_se")
    assert state.summary(metrics="residual_se", n_predictors=1).item() == pytest.approx(7**0.5)
    with pytest.raises(TypeError, match="it is for adj_r2, residual_se, aic, bic"):
        state.summary(metrics="r2", n_predictors=1)


@pytest.mark.parametrize(
    ("summary", "value"),
    pair_with_summaries([[0.1, 0.9], np.array([0.1, 0.9]), "0.5", "", nan, inf, True, {}]),
)
def test_invalid_option_value_raises_with_its_name(summary, value):
    for name, metric in fx.metrics().items():
        for option in metric.options:
            is_numeric = option in ("delta", "power", "quantile")
            error = TypeError if is_numeric and not isinstance(value, float | dict) else ValueError
            with pytest.raises(error, match=f"^`?{option}`? must be"):
                summary(metrics=name, **{option: value})


@pytest.mark.parametrize("metrics", [5, fx.r2, [fx.r2], [["r2"]]])
def test_non_string_metric_raises(metrics):
    with pytest.raises(TypeError, match="a metric is given by its name"):
        DATA.fit.summary("y", "p", metrics=metrics)


@pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
def test_mase_and_rmsse_cannot_share_a_scale(summary):
    with pytest.raises(ValueError, match="give mase the MAE of the naive"):
        summary(metrics=["mase", "rmsse"], scale="s")


def test_number_is_constant_auxiliary_column(engine_or_merge):
    assert engine_or_merge(DATA, "mase", pred="p", scale=0.5) == pytest.approx(7 / 5 / 0.5)
    assert engine_or_merge(DATA, "skill", pred="p", baseline=0) == pytest.approx(1 - 21 / 138)
    assert engine_or_merge(DATA, "n_scale", pred="p", scale=2, weights="w") == 4
    with pytest.raises(ValueError, match=r"scale`? must be finite"):
        engine_or_merge(DATA, "mase", pred="p", scale=nan)


def test_states_with_different_constants_do_not_add():
    first, second = (DATA.fit.moments("y", "p", metrics="mase", scale=s) for s in (1.5, 2))
    with pytest.raises(ValueError, match="not match"):
        first + second


def test_number_is_label_in_frame_with_numeric_labels():
    df = pd.DataFrame([[1, 2, 4], [3, 3, 4]])
    assert df.fit.mase(0, 1, scale=2) == 0.125
    with pytest.raises(KeyError, match="unknown column 3"):
        df.fit.mase(0, 1, scale=3)


def test_chart_accepts_constant_scale():
    chart = DATA.fit.plot.segments("y", "p", by="g", metric="mase", scale=8, ci=None)
    assert '"value": 0.125' in chart.to_json()


@pytest.mark.parametrize(("role", "missing"), [("scale", "drop"), ("baseline", "propagate")])
def test_rows_with_auxiliary_value_are_counted(engine_or_merge, role, missing):
    options = {"pred": "p", role: "s", "missing": missing}
    assert engine_or_merge(DATA, f"n_{role}", **options) == 3
    assert engine_or_merge(DATA, f"n_{role}", weights="w", **options) == 2


def test_auxiliary_count_follows_n(backend):
    df, options = backend(DATA), {"metrics": ["mase", "n", "skill"], "scale": "s", "baseline": "y"}
    table = backend.to_polars(df.fit.summary("y", "p", by="g", totals=True, weights="w", **options))
    assert table.columns[2:] == ["mase", "n", "n_scale", "n_baseline", "skill"]
    assert table["n", "n_scale", "n_baseline"].rows() == [(3, 2, 3), (1, 0, 1), (4, 2, 4)]
    assert table["n_scale"].dtype == pl.Int64
    windows = backend.to_polars(df.fit.rolling("y", "p", window=2, **options))
    assert windows["n_scale"].to_list() == [1, 1, 1, 1, 0, 1]
    with_limits = backend.to_polars(df.fit.summary("y", ["p", "y"], ci=0.9, **options))
    assert with_limits["n_scale"].to_list() == [3, 3]
    assert DATA.select(fx.summary("y", "p", **options)).item()["n_scale"] == 3


@pytest.mark.parametrize(
    ("name", "suggestion"),
    {
        **{"nse": "r2", "NSE": "r2", "r2_score": "r2", "rsq_trad": "r2", "rsq": "squared_corr"},
        **{"mean_absolute_error": "mae", "neg_root_mean_squared_error": "rmse", "mae_vec": "mae"},
        **{"mean_pinball_loss": "pinball", "d2_tweedie_score": "d2_tweedie", "KGE": "kge"},
        **{"rsme": "rmse", "pinbal": "pinball", "rPearson": "corr"},
        **dict.fromkeys(["mpe", "rmspe", "auc", "accuracy", "f1_score"]),
    }.items(),
)
def test_name_from_other_library_suggests_equivalent_metric_only(name, suggestion):
    message = f"did you mean '{suggestion}'" if suggestion else "the choices are: .*'within_r2'"
    with pytest.raises(ValueError, match=message):
        DATA.fit.summary("y", "p", metrics=name)
    for data in (DATA, pl.col("y")):
        with pytest.raises(AttributeError, match=message):
            getattr(data.fit, name)


def test_dask_accepts_constant_and_counts_auxiliary_rows():
    dd = pytest.importorskip("dask.dataframe")
    pytest.importorskip("fitexpr.dask")
    ddf = dd.from_pandas(DATA.to_pandas(), npartitions=3)
    table = ddf.fit.summary("y", "p", metrics=["n", "mase", "skill"], scale=2, baseline="s")
    assert table.compute().iloc[0, :4].tolist() == [5, 5, 3, 0.7]
