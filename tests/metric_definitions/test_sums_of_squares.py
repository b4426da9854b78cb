"""The sums of squares and their metrics against certified values, published values and peers."""

import math

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from sklearn import metrics
from support.interfaces import EXPRESSION_INTERFACES, call_expr_rolling, make_frame
from support.nist import iter_nist_datasets


def test_sst_matches_nist_univariate(interface, reference_data):
    for name, metadata, data in iter_nist_datasets(reference_data, "univariate"):
        if interface is call_expr_rolling and len(data) > 1500:
            continue  # polars' rolling windows take quadratic time here.
        certified = metadata["certified"]
        tolerance = max(1e-12, 10 ** (0.1 - metadata["attainable_digits"]["sst"]))
        if interface in EXPRESSION_INTERFACES:
            tolerance += 1e-14 * abs(float(certified["mean"])) / float(certified["sd"])
        assert interface(data, "sst") == pytest.approx(
            float(metadata["derived"]["sst"]), rel=tolerance, abs=0
        ), name


def test_sse_matches_nist_nonlinear(engine, reference_data):
    for name, metadata, data in iter_nist_datasets(reference_data, "nonlinear"):
        actual = {
            "sse": engine(data, "sse", pred="y_pred"),
            "residual_sd": engine(
                data,
                "residual_se",
                pred="y_pred",
                n_predictors=metadata["model"]["n_parameters"] - 1,
            ),
        }
        for quantity, value in actual.items():
            tolerance = 10 ** (0.1 - metadata["attainable_digits"][quantity])
            assert value == pytest.approx(
                float(metadata["certified"][quantity]), rel=tolerance, abs=0
            ), name


def test_rmse_and_r2_match_yardstick(engine, reference_data):
    data = pl.read_csv(reference_data / "real" / "yardstick_solubility_test.csv")
    data = data.rename({"solubility": "y"})
    assert engine(data, "rmse", pred="prediction") == pytest.approx(0.722, abs=5e-4)
    assert engine(data, "r2", pred="prediction") == pytest.approx(0.879, abs=5e-4)
    weighted = {"pred": "prediction", "weights": "weight"}
    assert engine(data, "rmse", **weighted) == pytest.approx(0.7538961785445598, rel=1e-12)
    assert engine(data, "r2", **weighted) == pytest.approx(0.87379334808769, rel=1e-12)


def test_mse_and_r2_match_metrica(backend, reference_data):
    data = backend(pl.read_csv(reference_data / "real" / "metrica_apsim_crops.csv"))
    crops = backend.to_polars(data.fit.summary("obs", "pred", by="crop")).rows_by_key(
        "crop", named=True, unique=True
    )
    assert crops["wheat"]["mse"] == pytest.approx(2.77702701, abs=1e-8)
    assert crops["wheat"]["r2"] == pytest.approx(0.83871126, abs=1e-8)
    assert crops["barley"]["rmse"] == pytest.approx(3.986028, abs=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_sums_match_scikit_learn_and_statsmodels(engine, weighted):
    rng = np.random.default_rng(1)
    x, w = rng.normal(size=(80, 3)), rng.uniform(0.1, 3, 80) if weighted else np.ones(80)
    y = x @ [1, -2, 0.5] + rng.normal(size=80)
    fit = sm.WLS(y, sm.add_constant(x), weights=w).fit()
    data = make_frame(y=y, p=fit.fittedvalues, w=w)

    def compute_metric(name, **options):
        return engine(data, name, pred="p", **({"weights": "w"} if weighted else {}), **options)

    expected = {
        "sst": fit.centered_tss,
        "ssr": fit.ess,
        "sse": fit.ssr,
        "explained_ratio": fit.rsquared,
        "r2": metrics.r2_score(y, fit.fittedvalues, sample_weight=w),
        "mse": metrics.mean_squared_error(y, fit.fittedvalues, sample_weight=w),
        "rmse": metrics.root_mean_squared_error(y, fit.fittedvalues, sample_weight=w),
    }
    assert {name: compute_metric(name) for name in expected} == pytest.approx(expected, rel=1e-12)
    assert compute_metric("cross_term") == pytest.approx(0, abs=1e-12 * fit.centered_tss)
    assert compute_metric("adj_r2", n_predictors=3) == pytest.approx(fit.rsquared_adj, rel=1e-12)
    assert compute_metric("residual_se", n_predictors=3) == pytest.approx(
        math.sqrt(fit.scale), rel=1e-12
    )
