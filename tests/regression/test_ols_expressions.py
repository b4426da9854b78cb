"""The polars expressions `ols`, `residuals` and `fitted` agree with the model of a frame."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal, assert_series_equal
from support.interfaces import HAS_POLARS_2_2
from support.regression_cases import generate_mixed_frame

MIXED = generate_mixed_frame()
Y = pl.col("y").fit


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("predictors", [["x"], ["x", "z", "a"], []], ids=str)
def test_residuals_and_fitted_values_match_model(predictors, is_lazy):
    data = MIXED.with_columns(
        pl.when(pl.col("p") < 4).then("x"), pl.when(pl.col("p") > 0.3).then("y")
    )
    model = data.fit.ols("y", predictors, by="g", weights="w")
    expected = pl.DataFrame({"residual": model.residuals(), "fitted": model.predict()})
    frame = data.lazy() if is_lazy else data
    residuals = Y.residuals(*predictors, weights="w")
    fitted = Y.fitted(predictors, weights="w")

    all_groups = frame.select(residuals.over("g"), fitted.over("g")).lazy().collect()
    assert_frame_equal(all_groups, expected)
    one_group = frame.filter(g=1).select(residuals, fitted).lazy().collect()
    assert_frame_equal(one_group, expected.filter(data["g"] == 1))
    assert frame.clear().select(residuals, fitted).lazy().collect().shape == (0, 2)
    filtered = frame.with_columns(residuals.over("g")).filter(pl.col("z") > 0).lazy().collect()
    assert_series_equal(filtered["residual"], expected["residual"].filter(data["z"] > 0))


@pytest.mark.parametrize(
    "options",
    [
        {"errors": "HC3"},
        {"errors": "cluster", "cluster": ["a", "month"]},
        {"errors": "HAC", "order": "p", "lags": 2},
    ],
)
def test_robust_errors_match_model(options):
    fits = MIXED.group_by("g").agg(Y.ols(["x", "z"], **options)).sort("g").unnest("ols")
    expected = MIXED.fit.ols("y ~ x + z", by="g").coefficients(**options)["std_error"]
    np.testing.assert_allclose(fits["std_errors"].struct.unnest().to_numpy().ravel(), expected)


@pytest.mark.skipif(not HAS_POLARS_2_2, reason="polars 1 cannot expand a selector in an expression")
@pytest.mark.parametrize(
    "selector", [cs.by_name("x", "z"), pl.col("^[xz]$")], ids=["name", "regex"]
)
def test_selector_expands_to_predictors(selector):
    for build_expression in (Y.ols, Y.residuals):
        actual = MIXED.select(build_expression(selector, "p").over("g"))
        assert_frame_equal(actual, MIXED.select(build_expression("x", "z", "p").over("g")))
