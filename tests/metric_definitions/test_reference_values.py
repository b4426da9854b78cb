"""The metrics against peer libraries and published values, and at the edges of their domains."""

from decimal import Decimal, localcontext
from functools import cache
from math import inf

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk
from support.interfaces import (
    EXPRESSION_INTERFACES,
    KERNEL_INTERFACES,
    call_expr_agg,
    call_function,
    call_polars_by,
    has_in_memory_fallback,
    make_frame,
    needs_polars_2_2,
)
from utilsforecast import losses

import fitexpr as fx
from fitexpr.metric_definitions import registry

rng = np.random.default_rng(3)
Y = rng.gamma(4, 2, 60)
P, B = Y * rng.lognormal(0, 0.2, 60), Y * rng.lognormal(0, 0.4, 60)
DATA = make_frame(y=Y, p=P, b=B, w=rng.uniform(0.1, 3, 60), s=[2.5] * 60)


def iter_peer_cases(w):
    """Yield (metric name, options, expected value) for the weights `w`."""
    weights = {"sample_weight": w}
    (var_y, cov), (_, var_p) = np.cov(Y, P, aweights=w, ddof=0)
    mean_y, mean_p = np.average(Y, weights=w), np.average(P, weights=w)
    corr, line = cov / np.sqrt(var_y * var_p), sm.WLS(Y, sm.add_constant(P), weights=w).fit()
    mae, rmse = sk.mean_absolute_error(Y, P, **weights), sk.root_mean_squared_error(Y, P, **weights)
    kge_parts = [corr - 1, np.sqrt(var_p / var_y) - 1, mean_p / mean_y - 1]
    yield "mae", {}, mae
    yield "bias", {}, mean_p - mean_y
    yield "max_error", {}, sk.max_error(Y, P)
    yield "median_ae", {}, sk.median_absolute_error(Y, P, **(weights if np.ptp(w) else {}))
    yield "mape", {}, sk.mean_absolute_percentage_error(Y, P, **weights)
    yield "smape", {}, np.average(2 * abs(Y - P) / (Y + P), weights=w)
    yield "wape", {}, mae / mean_y
    yield "msle", {}, sk.mean_squared_log_error(Y, P, **weights)
    yield "rmsle", {}, sk.root_mean_squared_log_error(Y, P, **weights)
    for normalizer, magnitude in {"mean": mean_y, "sd": np.sqrt(var_y), "range": np.ptp(Y)}.items():
        yield "nrmse", {"normalizer": normalizer}, rmse / magnitude
    yield "huber", {"delta": 1.5}, np.average(special.huber(1.5, Y - P), weights=w)
    yield "pinball", {"quantile": 0.9}, sk.mean_pinball_loss(Y, P, alpha=0.9, **weights)
    yield "explained_variance", {}, sk.explained_variance_score(Y, P, **weights)
    yield "corr", {}, corr
    yield "squared_corr", {}, line.rsquared
    yield "r2_uncentered", {}, 1 - rmse**2 / np.average(Y**2, weights=w)
    yield "within_r2", {}, sk.r2_score(Y, P, **weights)
    yield "ccc", {}, 2 * cov / (var_y + var_p + (mean_y - mean_p) ** 2)
    yield "kge", {}, 1 - np.linalg.norm(kge_parts)
    yield "calibration_intercept", {}, line.params[0]
    yield "calibration_slope", {}, line.params[1]
    yield "poisson_deviance", {}, sk.mean_poisson_deviance(Y, P, **weights)
    yield "gamma_deviance", {}, sk.mean_gamma_deviance(Y, P, **weights)
    for power in ({"power": power} for power in (-1, 0, 1, 1.5, 2, 3)):
        yield "tweedie_deviance", power, sk.mean_tweedie_deviance(Y, P, **power, **weights)
        yield "d2_tweedie", power, sk.d2_tweedie_score(Y, P, **power, **weights)
    yield "skill", {"baseline": "b"}, 1 - rmse**2 / sk.mean_squared_error(Y, B, **weights)
    yield "relative_mae", {"baseline": "b"}, mae / sk.mean_absolute_error(Y, B, **weights)
    yield "n_baseline", {"baseline": "b"}, 60
    yield "n_scale", {"scale": "s"}, 60
    yield "mase", {"scale": "s"}, mae / 2.5
    yield "rmsse", {"scale": "s"}, rmse / 2.5
    yield "total_weight", {}, w.sum()
    yield "truth_mean", {}, mean_y
    yield "pred_mean", {}, mean_p
    yield "percent_bias", {}, mean_p / mean_y - 1
    yield "actual_to_expected", {}, mean_y / mean_p
    # A rank is the weight of the smaller values, and half that of the equal ones.
    rank_y, rank_p = (np.heaviside(np.subtract.outer(v, v), 0.5) @ w for v in (Y, P))
    covariances = np.cov([Y, rank_y, rank_p], aweights=w)
    yield "spearman", {}, covariances[1, 2] / np.sqrt(covariances[1, 1] * covariances[2, 2])
    yield "gini", {}, covariances[0, 2] / covariances[0, 1]


def get_weights(weighted):
    return DATA["w"].to_numpy() if weighted else np.ones(60)


@cache
def list_peer_cases(weighted):
    return list(iter_peer_cases(get_weights(weighted)))


# Weighted expressions use the kernel, so one of them represents the others.
@pytest.mark.parametrize(
    ("interface", "weighted"),
    [
        *((interface, True) for interface in (*KERNEL_INTERFACES, call_expr_agg)),
        *(
            (interface, False)
            for interface in (*EXPRESSION_INTERFACES, call_function, call_polars_by)
        ),
    ],
)
def test_metrics_match_peer_libraries(interface, weighted):
    w = get_weights(weighted)
    weights = {"weights": "w"} if weighted else {}
    data = pl.concat([make_frame(y=[None], p=[1], b=[1], w=[1], s=[1]), DATA])
    for name, options, expected in list_peer_cases(weighted):
        actual = interface(data, name, pred="p", **options, **weights)
        assert actual == pytest.approx(expected, rel=1e-11, abs=0), (name, options)
    fit = sm.WLS(Y, sm.add_constant(np.c_[P, B]), weights=w).fit()
    fitted = DATA.with_columns(p=fit.fittedvalues)
    for name in ("aic", "bic"):
        actual = interface(fitted, name, pred="p", n_predictors=2, **weights)
        assert actual == pytest.approx(getattr(fit, name), rel=1e-12)


def test_every_metric_has_function_and_reference_test():
    squares = "n n_missing sst ssr sse cross_term mse rmse r2 explained_ratio adj_r2 residual_se"
    checked = {name for name, _, _ in list_peer_cases(weighted=False)} | {
        "aic",
        "bic",
        *squares.split(),
    }
    checked |= {"coverage", "interval_width", "interval_score"}  # See test_quantiles.py.
    assert set(fx.metrics()) == checked
    assert all(callable(getattr(fx, name)) for name in checked)
    assert "lower is better" in repr(fx.metrics())


@needs_polars_2_2
def test_unweighted_expressions_stream():
    for name, options, _ in list_peer_cases(weighted=False):
        query = DATA.lazy().group_by("s").agg(getattr(fx, name)("y", "p", **options))
        needs_all_rows = name in ("median_ae", "spearman", "gini") or (
            name == "d2_tweedie" and options["power"] != 0
        )
        assert has_in_memory_fallback(query) == needs_all_rows, name


def test_forecast_metrics_match_utilsforecast():
    history = pd.DataFrame({"unique_id": 0, "ds": range(60), "y": B})
    df = pd.DataFrame({"unique_id": 0, "ds": range(60, 120), "y": Y, "p": P})
    steps, seasonal = np.diff(B), {"seasonality": 1, "train_df": history}
    assert fx.smape(Y, P) == pytest.approx(2 * losses.smape(df, ["p"])["p"].item())
    assert fx.bias(Y, P) == pytest.approx(losses.bias(df, ["p"])["p"].item())
    mase = fx.mase(Y, P, scale=np.full(60, abs(steps).mean()))
    assert mase == pytest.approx(losses.mase(df, ["p"], **seasonal)["p"].item())
    rmsse = fx.rmsse(Y, P, scale=np.full(60, np.sqrt((steps**2).mean())))
    assert rmsse == pytest.approx(losses.rmsse(df, ["p"], **seasonal)["p"].item())


def test_metrics_match_published_values(engine, reference_data):
    solubility = pl.read_csv(reference_data / "real" / "yardstick_solubility_test.csv")
    solubility = solubility.rename({"solubility": "y", "prediction": "p"})
    assert engine(solubility, "mae", pred="p") == pytest.approx(0.545, abs=5e-4)
    assert engine(solubility, "ccc", pred="p") == pytest.approx(0.937, abs=5e-4)
    assert engine(solubility, "mae", pred="p", weights="weight") == pytest.approx(
        0.5682938341166234
    )
    crops = pl.read_csv(reference_data / "real" / "metrica_apsim_crops.csv").rename({"obs": "y"})
    published = {
        "wheat": {"mae": 1.32781184, "squared_corr": 0.84555376, "ccc": 0.91553253},
        "barley": {"squared_corr": 0.4512998, "ccc": 0.6693644},
    }
    for crop, values in published.items():
        actual = {name: engine(crops.filter(crop=crop), name, pred="pred") for name in values}
        assert actual == pytest.approx(values, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "y", "p"),
    [
        ("mape", 0, 1),
        ("smape", inf, 1),
        ("msle", -3, 1),
        ("rmsle", 1, -1),
        ("msle", -3, -3),
        ("poisson_deviance", -1, 1),
        ("poisson_deviance", 0, 0),
        ("gamma_deviance", 0, 1),
        ("max_error", inf, inf),
        ("median_ae", inf, inf),
    ],
)
def test_row_outside_domain_makes_metric_undefined(engine, name, y, p):
    assert engine(make_frame(y=[1, y, 3], p=[2, p, 3]), name, pred="p") is None


def test_smape_counts_zero_for_zero_as_no_error(engine_or_merge):
    assert engine_or_merge(make_frame(y=[0, 0, 4, 6], p=[0, -0.0, 4, 2]), "smape", pred="p") == 0.25
    assert engine_or_merge(make_frame(y=[0, 0], p=[0, 1e-300]), "smape", pred="p") == 1


@pytest.mark.parametrize("y", [[-5, -4, 0, 0, 9], [0.1, 0.2, -0.3], (Y - Y.mean()) * 1e-50])
def test_mean_within_rounding_of_zero_makes_ratios_undefined(engine_or_merge, y):
    data = make_frame(y=y, p=np.abs(y) + 1, w=[0.3] * len(y))
    for options in ({"pred": "p"}, {"pred": "p", "weights": "w"}):
        assert engine_or_merge(data, "kge", **options) is None
        assert engine_or_merge(data, "nrmse", **options) is None
        assert engine_or_merge(data, "d2_tweedie", power=-1, **options) is None


def test_tiny_nonzero_mean_is_valid_divisor(engine_or_merge):
    y = np.array([-5, -4, 0, 0, 9]) + 2.0**-33
    data = make_frame(y=y, p=y + 1)
    assert engine_or_merge(data, "nrmse", pred="p") == pytest.approx(2**33, rel=1e-4)
    assert engine_or_merge(data, "kge", pred="p") == pytest.approx(1 - 2**33, rel=1e-4)
    assert engine_or_merge(
        make_frame(y=[1e-100, 3e-100], p=[2e-100] * 2), "nrmse", pred="p"
    ) == pytest.approx(0.5)


def test_constant_column_has_zero_covariance(engine_or_merge):
    constant, varied = np.full(301, 1e9 + 0.1), np.sin(np.arange(301)) * 1e-9
    assert engine_or_merge(make_frame(y=varied, p=constant), "explained_variance", pred="p") == 0
    assert engine_or_merge(make_frame(y=constant, p=varied), "calibration_slope", pred="p") == 0
    assert engine_or_merge(make_frame(y=[0.1] * 301, p=[0.1 + 2**-56] * 301), "ccc", pred="p") == 0


def test_correlation_is_scale_invariant(engine):
    data = make_frame(y=[1e-100, 2e-100, 3e-100], p=[1e100, 3e100, 2e100])
    assert engine(data, "corr", pred="p") == pytest.approx(0.5, rel=1e-14)


@pytest.mark.parametrize(("name", "options"), [("r2", {}), ("d2_tweedie", {"power": 1})])
@pytest.mark.parametrize("constant", [0.1, 0.3, 0.7])
def test_compare_is_undefined_when_one_row_holds_all_variance(name, options, constant):
    data = make_frame(y=[constant] * 59 + [9], p=P, b=B)
    table = data.fit.compare("y", "p", baseline="b", metric=name, **options)
    assert table["low", "high", "p_value"].row(0) == (None, None, None)


def test_undefined_metric_does_not_affect_other_groups_or_metrics(backend):
    data = make_frame(g=[1, 1, 2], y=[0, 1, 4], p=[1, 1, 5])
    table = backend.to_polars(backend(data).fit.summary("y", "p", by="g", metrics=["mape", "mae"]))
    assert table.rows() == [(1, None, 0.5), (2, 0.25, 1)]


def test_correlation_ignores_bias_and_is_undefined_for_constant(engine):
    assert engine(
        make_frame(y=[1, 2, 3], p=[11, 12, 13]), "squared_corr", pred="p"
    ) == pytest.approx(1)
    constant = make_frame(y=range(301), p=[0.1] * 301)
    assert [engine(constant, name, pred="p") for name in ("corr", "calibration_slope")] == [
        None,
        None,
    ]
    assert engine(make_frame(y=[0.7] * 3, p=[1, 2, 3]), "d2_tweedie", pred="p", power=1) is None


def test_missing_auxiliary_value_skips_row(engine):
    data = make_frame(y=[1, 2, 9], p=[2, 2, 0], b=[3, 2, None], s=[2, 2, None])
    assert engine(data, "skill", pred="p", baseline="b") == pytest.approx(0.75)
    assert engine(data, "mase", pred="p", scale="s") == pytest.approx(0.25)
    assert engine(data, "skill", pred="p", baseline="b", missing="propagate") is None
    assert engine(data.with_columns(s=0), "mase", pred="p", scale="s") is None


@pytest.fixture
def high_precision_decimals():
    with localcontext(prec=60):
        yield


def test_logarithmic_losses_are_accurate_at_large_offset(engine, high_precision_decimals):
    pairs = [(Decimal(10**9 + y), Decimal(10**9 + p)) for y, p in [(1, 2), (2, 2), (6, 4)]]
    mean = sum(y for y, _ in pairs) / 3

    def compute_poisson_deviance(pairs):
        return sum(2 * (y * (y / p).ln() - y + p) for y, p in pairs) / 3

    data = make_frame(y=[float(y) for y, _ in pairs], p=[float(p) for _, p in pairs])
    msle = sum(((1 + y) / (1 + p)).ln() ** 2 for y, p in pairs) / 3
    assert engine(data, "msle", pred="p") == pytest.approx(float(msle), rel=1e-12, abs=0)
    assert engine(data, "poisson_deviance", pred="p") == pytest.approx(
        float(compute_poisson_deviance(pairs)), rel=1e-12, abs=0
    )
    d2 = 1 - compute_poisson_deviance(pairs) / compute_poisson_deviance(
        [(y, mean) for y, _ in pairs]
    )
    assert engine(data, "d2_tweedie", pred="p", power=1) == pytest.approx(float(d2), rel=1e-12)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 3, 7.5, inf]), st.integers(0, 3)), min_size=1))
def test_integer_weights_repeat_rows_in_median(rows):
    errors, repeats = map(np.array, zip(*rows, strict=True))
    data = make_frame(y=0 * repeats, p=errors, w=repeats * 0.1)
    expected = np.median(np.repeat(errors, repeats)) if repeats.any() else None
    assert call_polars_by(data, "median_ae", pred="p", weights="w") == expected
    assert call_function(data, "median_ae", pred="p") == np.median(errors)


def test_multithreaded_losses_match_polars():
    data = DATA.sample(400_000, with_replacement=True, seed=0).with_columns(
        g=pl.int_range(400_000) % 3
    )
    magnitude = (pl.col("y") - pl.col("p")).abs()
    expected = (
        data.group_by("g")
        .agg(a=magnitude.mean(), b=magnitude.max(), c=magnitude.median())
        .sort("g")
    )
    actual = data.fit.summary("y", "p", by="g", metrics=["mae", "max_error", "median_ae"])
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.fixture
def custom_metrics(isolated_registry):
    def overshoot(y, pred):
        return np.maximum(pred - y, 0)

    fx.register_metric(
        "hits", loss=lambda y, pred: np.where(abs(y - pred) < 1, 1, 0), better="higher"
    )
    fx.register_metric("over", formula=lambda m, *, cost=1: cost * m.total(overshoot) / m.sst)


def test_custom_loss_and_formula_on_frames_and_expressions(backend, custom_metrics):
    data = make_frame(y=[1, 2, 3, None], p=[1, 2, 6, 1], w=[1, 1, 2, 1])
    table = backend(data).fit.summary("y", "p", metrics=["hits", "over"], weights="w", cost=11)
    assert backend.to_polars(table).rows() == [pytest.approx((0.5, 11 * 6 / 2.75))]
    struct = data.select(fx.summary("y", "p", metrics=["hits", "over"])).item()
    assert struct == pytest.approx({"hits": 2 / 3, "over": 1.5})


def test_built_in_metric_cannot_be_replaced():
    with pytest.raises(ValueError, match="built-in"):
        fx.register_metric("r2", loss=lambda y, pred: y)


def test_unrequested_loss_is_not_evaluated(custom_metrics):
    fx.register_metric("hits", loss=lambda y, pred: pytest.fail("this loss was not requested"))
    assert fx.summary([1, 2], [1, 3], metrics=["mae"]) == {"mae": 0.5}


def test_listing_order_does_not_depend_on_registration_order(monkeypatch, custom_metrics):
    expected = [*registry.BUILT_IN_METRICS, "hits", "over"]
    assert list(fx.metrics()) == expected
    reordered = {name: registry.METRICS[name] for name in ["hits", "over", *sorted(expected)]}
    monkeypatch.setattr(registry, "METRICS", reordered)
    assert list(fx.metrics()) == expected


def test_every_defined_metric_is_listed_as_built_in():
    defined = {name for name, metric in fx.metrics().items() if metric.is_built_in}
    assert defined == set(registry.BUILT_IN_METRICS)
