"""Prediction intervals, variance inflation, and leave-one-out statistics, also with outliers."""

import pickle

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from polars.testing import assert_frame_equal
from scipy import stats
from statsmodels.stats.outliers_influence import OLSInfluence, variance_inflation_factor
from support.interfaces import make_frame
from support.regression_cases import generate_mixed_frame, iter_segments

DATA = generate_mixed_frame()
ROW_INDEX = pl.int_range(pl.len())


def generate_frame_with_outliers(row_count, outlier_rows, sentinel):
    """Return three interleaved groups, with `sentinel` in each column's row of `outlier_rows`."""
    x, z, noise = np.random.default_rng(0).normal(size=(3, row_count))
    frame = pl.DataFrame({"g": np.arange(row_count) % 3, "x": x, "z": z, "y": x + noise})
    outliers = (
        pl.when(row == ROW_INDEX).then(sentinel).otherwise(name).alias(name)
        for name, row in outlier_rows.items()
    )
    return frame.with_columns(outliers, w=1 + ROW_INDEX % 4)


@pytest.mark.parametrize(
    ("backend", "weights"), [("pandas", None), ("polars", "w"), ("lazy", "w")], indirect=["backend"]
)
@pytest.mark.parametrize("predictors", ["x + z + a", "0 + x", "x + z | a"])
def test_prediction_intervals_match_statsmodels(backend, predictors, weights):
    model = backend(DATA).fit.ols(f"y ~ {predictors}", by="g", weights=weights)
    new_frame = generate_mixed_frame(12, seed=3)
    for group, rows in iter_segments(DATA):
        formula = f"y ~ {predictors.replace('|', '+')}"
        reference = smf.wls(formula, rows, weights=rows["w"] if weights else 1.0).fit()
        new_rows = new_frame.filter(g=group)
        expected = reference.get_prediction(new_rows.to_pandas())
        noise_variances = {
            "confidence": 0,
            "prediction": reference.scale / (new_rows["w"].to_numpy() if weights else 1),
        }
        for interval, noise_variance in noise_variances.items():
            actual = backend.to_polars(
                model.predict(backend(new_rows), interval=interval, level=0.8)
            )
            standard_errors = np.sqrt(expected.var_pred_mean + noise_variance)
            half_widths = stats.t.ppf(0.9, reference.df_resid) * standard_errors
            limits = expected.predicted_mean[:, None] + np.outer(half_widths, [0, -1, 1])
            np.testing.assert_allclose(actual["fit", "low", "high"], limits, 1e-8)
        if not weights:
            np.testing.assert_allclose(actual["low", "high"], expected.conf_int(True, 0.2), 1e-8)


def test_weighted_prediction_interval_requires_weight_column():
    model = DATA.fit.ols("y ~ x", weights="w")
    assert model.predict(DATA["x",], interval="confidence").null_count().row(0) == (0, 0, 0)
    with pytest.raises(ValueError, match="add the column 'w'"):
        model.predict(DATA["x",], interval="prediction")


def test_intervals_are_accurate_at_large_offset():
    data = DATA.with_columns(x=(pl.col("x") * 64).round())
    expected, actual = (
        frame.fit.ols("y ~ x + z").predict(interval="confidence")
        for frame in (data, data.with_columns(pl.col("x") + 1e12))
    )
    assert_frame_equal(actual, expected, rel_tol=1e-10)


def test_vif_matches_statsmodels_and_is_infinite_if_collinear(backend):
    data = DATA.with_columns(correlated=pl.col("x") + pl.col("p") / 9, twice_z=pl.col("z") * 2)
    model = pickle.loads(pickle.dumps(backend(data).fit.ols("y ~ x + correlated + z")))
    design = data.select(pl.lit(1.0), "x", "correlated", "z").to_numpy()
    expected = [variance_inflation_factor(design, index) for index in (1, 2, 3)]
    np.testing.assert_allclose(backend.to_polars(model.vif())["vif"], expected, 1e-8)
    collinear = backend.to_polars(backend(data).fit.ols("y ~ x + z + twice_z").vif())["vif"]
    assert collinear.is_infinite().to_list() == [False, True, True]


@pytest.mark.parametrize(
    ("backend", "predictors"),
    [("pandas", "x + z + a"), ("lazy", "x + z | a")],
    indirect=["backend"],
)
def test_diagnostics_match_statsmodels(backend, predictors):
    model = backend(DATA).fit.ols(f"y ~ {predictors}", by="g")
    table = backend.to_polars(model.diagnostics())
    summary = backend.to_polars(model.summary(loo=True))
    for group, rows in iter_segments(DATA):
        reference = smf.ols("y ~ x + z + a", rows).fit()
        influence = OLSInfluence(reference)
        expected = np.c_[
            reference.fittedvalues,
            reference.resid,
            influence.hat_matrix_diag,
            influence.resid_studentized_external,
            influence.cooks_distance[0],
            influence.resid_press,
        ]
        np.testing.assert_allclose(table.filter(DATA["g"] == group), expected, 1e-8)
        press = influence.ess_press
        actual = summary.filter(g=group)["press", "loo_r2"].row(0)
        np.testing.assert_allclose(actual, [press, 1 - press / reference.centered_tss], 1e-9)


def test_weighted_diagnostics_match_refit_with_row_indicator():
    data = DATA.head(8)
    for index, row in enumerate(data.fit.ols("y ~ x", weights="w").diagnostics().to_dicts()):
        rows = data.to_pandas().assign(is_row=np.arange(data.height) == index)
        reference = smf.wls("y ~ x + is_row", rows, weights=rows["w"]).fit()
        assert row["loo_residual"] == pytest.approx(reference.params["is_row[T.True]"])
        assert row["studentized"] == pytest.approx(reference.tvalues["is_row[T.True]"])


def test_leave_one_out_statistics_are_undefined_at_unit_leverage():
    model = make_frame(x=[0, 0, 0, 1, None], y=[1, 2, 6, 5, 1]).fit.ols("y ~ x")
    assert model.diagnostics().row(3) == pytest.approx((5, 0, 1, None, None, None))
    assert model.diagnostics().row(4) == (None,) * 6
    assert model.summary(loo=True)["loo_r2"].item() is None


@pytest.mark.parametrize("absorb", [None, "parity"])
@pytest.mark.parametrize("sentinel", [999_999, 1e9])
@pytest.mark.parametrize(
    ("backend", "outlier_rows"),  # every outlier is in group 1
    [("pandas", {"x": 4}), ("polars", {"y": 4}), ("lazy", {"x": 4, "z": 7})],
    indirect=["backend"],
)
def test_diagnostics_match_leave_one_out_refit_for_outlier(backend, outlier_rows, sentinel, absorb):
    data = generate_frame_with_outliers(90, outlier_rows, sentinel)
    data = data.with_columns(parity=ROW_INDEX % 2)
    model = backend(data).fit.ols("y", ["x", "z"], by="g", absorb=absorb, weights="w")
    table = backend.to_polars(model.diagnostics())
    design = np.c_[np.ones(90), data.select(["x", "z", absorb] if absorb else ["x", "z"])]
    rank = design.shape[1]
    y, sqrt_weights = data["y"].to_numpy(), np.sqrt(data["w"].to_numpy())
    for row in outlier_rows.values():
        others = np.setdiff1d(np.arange(1, 90, 3), row)
        scales = abs(design[others]).max(axis=0)
        weighted_design = design[others] * sqrt_weights[others, None]
        inverse = np.linalg.pinv(weighted_design / scales) / scales[:, None]
        residuals = y - design @ inverse @ (y * sqrt_weights)[others]
        loo_sse = ((residuals * sqrt_weights)[others] ** 2).sum()
        variance_ratio = ((design[row] * sqrt_weights[row] @ inverse) ** 2).sum()
        sse_reduction = (residuals[row] * sqrt_weights[row]) ** 2 / (1 + variance_ratio)
        studentized = np.sign(residuals[row]) * np.sqrt(sse_reduction * (29 - rank) / loo_sse)
        cooks_d = sse_reduction * variance_ratio / (rank * (loo_sse + sse_reduction) / (30 - rank))
        actual = table["loo_residual", "studentized", "cooks_d"].row(row)
        np.testing.assert_allclose(actual, [residuals[row], studentized, cooks_d], 1e-5)
    press = (table["loo_residual"] ** 2 * data["w"]).filter(data["g"] == 1).sum()
    assert backend.to_polars(model.summary(loo=True))["press"][1] == pytest.approx(press)
    assert not backend.to_polars(model.coefficients(errors="HC3"))["std_error"].has_nulls()


@pytest.mark.parametrize("sentinel", [999_999, 999_999_999])
@pytest.mark.parametrize(
    ("backend", "weights"), [("pandas", None), ("lazy", "w")], indirect=["backend"]
)
def test_hc3_with_outlier_is_equal_for_dummies_and_absorbed_factor(backend, sentinel, weights):
    data = backend(generate_frame_with_outliers(40, {"x": 0, "z": 0}, sentinel))
    absorbed, dummies = (
        backend.to_polars(data.fit.ols(formula, weights=weights).coefficients(errors="HC3"))
        .filter(pl.col("term").is_in(["x", "z"]))
        .get_column("std_error")
        for formula in ("y ~ x + z | g", "y ~ x + z + C(g)")
    )
    np.testing.assert_allclose(absorbed, dummies, 1e-6, equal_nan=False)


@pytest.mark.parametrize("outlier_columns", ["x", "xy", "xzy"])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x * z", "y ~ poly(x, 2, raw=True) + C(level)"])
def test_hc3_with_outlier_matches_jackknife(formula, outlier_columns):
    """The first row is an outlier, and the last is the only row of its level."""
    data = generate_frame_with_outliers(40, dict.fromkeys(outlier_columns, 0), 999_999)
    data = data.with_columns(level=ROW_INDEX // 39)
    table = data.fit.ols(formula).coefficients(errors="HC3")
    table = table.filter(pl.col("term") != "C(level)[T.1]")
    samples = pl.concat(data.filter(i != ROW_INDEX).with_columns(omitted=i) for i in range(40))
    refits = samples.fit.ols(formula, by="omitted").coefficients().join(table, on="term")
    errors = refits.group_by("term").agg(
        hc3=pl.first("std_error_right"),
        jackknife=((pl.col("estimate") - pl.col("estimate_right")) ** 2).sum().sqrt(),
    )
    np.testing.assert_allclose(errors["hc3"], errors["jackknife"], 1e-6)
