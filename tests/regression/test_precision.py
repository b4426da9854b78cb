"""A fit that loses its precision to a fill value has the status "huge values", and no other has."""

import warnings

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from polars.testing import assert_frame_equal
from support.interfaces import force_batches
from support.regression_cases import generate_balanced_panel, generate_unbalanced_panel
from support.stored_precision_models import (
    FIXTURE_DIRECTORY,
    FORMULAS,
    generate_precision_cases,
    join_summary_and_coefficients,
)

import fitexpr as fx

PANEL = generate_unbalanced_panel()


def generate_frame(fill_value=0.0, filled_columns="", filled_rows=(3,), row_count=60):
    """Return a regular linear dataset, with `fill_value` in `filled_rows` of `filled_columns`."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, row_count))
    columns = {"x": x, "z": z, "y": 3 + 2 * x - z + noise}
    for name in filled_columns:
        columns[name][list(filled_rows)] = fill_value
    index = np.arange(row_count)
    return pl.DataFrame(
        columns | {"w": rng.uniform(0.5, 2, row_count), "a": index % 5, "b": index % 7}
    )


def generate_three_levels(fill_value, filled_column):
    """Return three levels of `g` with different slopes. In level A, `filled_column` is constant."""
    rng = np.random.default_rng(0)
    x = rng.normal(15, 5, 90)
    z, noise = rng.normal(size=(2, 90))
    y = x * np.tile([2, 1, 3], 30) + z + noise
    data = pl.DataFrame({"g": list("ABC") * 30, "x": x, "z": z, "y": y})
    filled = pl.when(g="A").then(fill_value).otherwise(filled_column)
    return data.with_columns(filled.alias(filled_column))


def generate_panel_with_filled_level(factor, row_count, filled_column, fill_value):
    """Return a panel whose first `row_count` rows form a level of `factor` with `fill_value`."""
    is_filled = pl.int_range(pl.len()) < row_count
    return PANEL.with_columns(
        pl.when(is_filled).then(99).otherwise(factor).alias(factor),
        pl.when(is_filled).then(fill_value).otherwise(filled_column).alias(filled_column),
    )


def compute_status(data, formula):
    return data.fit.ols(formula).summary().lazy().collect()["status"].item()


WEIGHTED_WITHOUT_INTERCEPT = {"weights": "w", "intercept": False}


@pytest.mark.parametrize(
    ("filled_columns", "predictors", "fill_value", "filled_rows", "options"),
    [
        ("xy", "x", 1e15, [0], {}),
        ("xy", "x", -9.97e36, [7, 55], WEIGHTED_WITHOUT_INTERCEPT),
        ("xy", "xz", 1e15, [7, 55], {}),
        ("xy", "xz", -9.97e36, [0], WEIGHTED_WITHOUT_INTERCEPT),
        ("xz", "xz", 1e15, [0], WEIGHTED_WITHOUT_INTERCEPT),
        ("xz", "xz", -9.97e36, [7, 55], {}),
    ],
)
def test_fill_value_withholds_fit_on_every_interface(
    ols, filled_columns, predictors, fill_value, filled_rows, options
):
    fit = ols(generate_frame(fill_value, filled_columns, filled_rows), list(predictors), **options)
    assert fit["n"] == 60
    assert np.isnan(np.array([fit["sse"], fit["r2"], *fit["estimate"]], float)).all()
    assert fit["status"] == "huge values"


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + z"])
def test_fill_value_is_detected_in_batches_of_one_row(formula, monkeypatch):
    force_batches(monkeypatch, 1)
    assert compute_status(generate_frame(1e20, "xy").lazy(), formula) == "huge values"


def test_filled_truth_in_one_factor_level_is_detected():
    data = generate_frame(1e20, "y", range(0, 60, 5))
    assert compute_status(data, "y ~ x + C(a)") == "huge values"


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ g + x"])
def test_filled_predictor_in_one_factor_level_is_detected(formula):
    assert compute_status(generate_three_levels(1e20, "x"), formula) == "huge values"


@pytest.mark.parametrize("filled_columns", ["xy", "xz"])
@pytest.mark.parametrize("absorbed", ["a", "a + b"])
def test_fill_value_is_detected_with_absorbed_effects(filled_columns, absorbed):
    data = generate_frame(1e20, filled_columns)
    assert compute_status(data, f"y ~ x + z | {absorbed}") == "huge values"


def test_smaller_fill_value_is_detected_with_two_absorbed_factors():
    assert compute_status(generate_frame(2**31, "xz"), "y ~ x + z | a + b") == "huge values"


@pytest.mark.parametrize(
    ("absorbed", "dummies"), [("", ""), ("| a", "+ C(a)"), ("| a + b", "+ C(a) + C(b)")]
)
def test_sse_is_correct_or_null_at_every_magnitude(absorbed, dummies):
    """In the limit, the filled row forces the slope of x to 1 and affects nothing else."""
    regular_rows = generate_frame(row_count=3000).to_pandas().drop(index=3)
    expected = smf.ols(f"I(y - x) ~ z {dummies}", regular_rows).fit().ssr
    for exponent in range(7, 25):
        data = generate_frame(10.0**exponent, "xy", row_count=3000)
        sse = data.fit.ols(f"y ~ x + z {absorbed}").summary()["sse"].item()
        if exponent == 7 or sse is not None:
            assert sse == pytest.approx(expected, rel=1e-4), exponent


@pytest.mark.parametrize("max_rescanned_rows", [0, 1000])
def test_only_windows_with_fill_value_are_withheld(backend, monkeypatch, max_rescanned_rows):
    monkeypatch.setattr("fitexpr.regression.sliding_gram.MAX_RESCANNED_ROWS", max_rescanned_rows)

    def fit_windows(data):
        result = backend(data).fit.rolling_ols("y ~ x + z", window=10, min_rows=1)
        return backend.to_polars(result)["x", "z", "z_se", "r2"].to_numpy(writable=True)

    expected = fit_windows(generate_frame())
    expected[20:30] = np.nan
    np.testing.assert_allclose(fit_windows(generate_frame(1e20, "xy", [20])), expected, 1e-9)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(60) * 1e18,
        10.0 ** np.linspace(0, 13, 60),
        np.sin(np.arange(60) * np.pi / 2),
        np.append(1e-10, np.arange(1, 60) * 1e5),
    ],
    ids=["all large", "all magnitudes", "rounded zeros", "one rounded zero"],
)
def test_genuine_perfect_and_collinear_fits_keep_their_status(x):
    data = generate_frame().with_columns(x=x, twice=2 * x)
    assert data.fit.ols("twice ~ x").summary()["status", "sse"].row(0) == ("ok", 0)
    assert compute_status(data, "y ~ x + twice") == "collinear"


def test_exact_line_with_one_large_row_is_perfect(ols):
    x = np.array([1, 2, 3, 2e12])
    fit = ols(pl.DataFrame({"x": x, "y": 2 * x}), ["x"])
    assert (fit["status"], fit["sse"]) == ("ok", 0)
    assert fit["estimate"] == pytest.approx([0, 2])


@pytest.mark.parametrize("absorbed", ["", " | a", " | a + b"])
@pytest.mark.parametrize("min_amount", [1, 1.9e-5])
def test_large_amounts_beside_one_small_amount_are_not_fill_values(absorbed, min_amount):
    usd = np.append(min_amount, np.linspace(1e9, 5e9, 59))
    data = generate_frame().with_columns(usd=usd, eur=0.92 * usd)
    assert compute_status(data, "eur ~ usd" + absorbed) == "ok"
    assert compute_status(data, "y ~ x + usd + eur" + absorbed) == "collinear"


def test_large_amounts_times_rounded_zeros_are_not_fill_values():
    month = np.arange(60) % 12
    angle = month * np.pi / 6
    revenue = 1e8 * np.random.default_rng(1).uniform(1, 2, 60)
    data = generate_frame().with_columns(month=month, s=np.sin(angle), c=np.cos(angle), rev=revenue)
    assert compute_status(data, "y ~ rev * (C(month) + s + c)") == "collinear"


@pytest.mark.parametrize(("filled_column", "fill_value"), [("x", 1e20), ("y", 9.97e36)])
def test_equal_slopes_treats_filled_group_as_constant(backend, filled_column, fill_value):
    with_zeros = generate_three_levels(0.0, filled_column).to_pandas()
    with warnings.catch_warnings(action="ignore"):  # the peer's design matrix is singular
        common_slope = smf.ols("y ~ x + g", with_zeros).fit()
        separate_slopes = smf.ols("y ~ x * g", with_zeros).fit()
    f, _, df = separate_slopes.compare_f_test(common_slope)
    model = backend(generate_three_levels(fill_value, filled_column)).fit.ols("y ~ x", by="g")
    assert backend.to_polars(model.equal_slopes())["f", "df"].row(0) == pytest.approx((f, df))


@pytest.mark.parametrize("filled_column", ["x", "y"])
def test_absorbed_level_removes_its_fill_value(filled_column):
    with_zeros = generate_three_levels(0.0, filled_column).to_pandas()
    expected = smf.ols("y ~ x + z + g", with_zeros).fit().ssr
    for fill_value in (1e20, 9.97e36, -3.4e38):
        summary = (
            generate_three_levels(fill_value, filled_column).fit.ols("y ~ x + z | g").summary()
        )
        assert summary["status", "sse"].row(0) == ("ok", pytest.approx(expected)), fill_value


@pytest.mark.parametrize("formula", ["y ~ x | firm", "y ~ x + C(year) | firm"])
@pytest.mark.parametrize("filled_column", ["x", "y"])
@pytest.mark.parametrize("row_count", [1, 3])
def test_filled_level_of_one_factor_leaves_weighted_fit_unchanged(
    formula, filled_column, row_count
):
    def fit_model(fill_value):
        data = generate_panel_with_filled_level("firm", row_count, filled_column, fill_value)
        return data.fit.ols(formula, weights="w")

    model = fit_model(9.97e36)
    assert model.summary()["status"].item() == "ok"
    expected = fit_model(0.0).coefficients()["estimate", "std_error"]
    actual = model.coefficients()["estimate", "std_error"]
    np.testing.assert_allclose(actual, expected, 1e-10, equal_nan=False)


@pytest.mark.parametrize("factor", ["firm", "year"])
@pytest.mark.parametrize("filled_column", ["x", "y"])
def test_filled_level_of_two_factors_is_absorbed_or_detected(factor, filled_column):
    def summarize_fit(fill_value):
        data = generate_panel_with_filled_level(factor, 1, filled_column, fill_value)
        return data.fit.ols("y ~ x | firm + year").summary()

    expected_sse = summarize_fit(0.0)["sse"].item()
    assert summarize_fit(999_999_999.0)["sse"].item() == pytest.approx(expected_sse, rel=1e-8)
    assert summarize_fit(1e20)["status", "sse"].row(0) == ("huge values", None)


MOSTLY_FILLED_PANEL = PANEL.with_columns(y=pl.when(pl.col("firm") < 45).then(1e15).otherwise("y"))


@pytest.mark.parametrize(
    ("data", "formula"),
    [(generate_frame(1e20, "xy"), "y ~ x + z"), (MOSTLY_FILLED_PANEL, "y ~ x | firm + year")],
    ids=["one filled row", "most absorbed levels filled"],
)
def test_fitted_and_stored_model_report_lost_precision(data, formula, tmp_path):
    model = data.fit.ols(formula)
    assert model.summary()["status", "sse"].row(0) == ("huge values", None)
    model.write_parquet(tmp_path / "model.parquet")
    assert_frame_equal(fx.read_model(tmp_path / "model.parquet").summary(), model.summary())


@pytest.mark.parametrize("factor", ["firm", "year"])
def test_two_factors_absorb_predictor_of_any_range(factor):
    data = PANEL.with_columns(size=10.0 ** (20 - 7 * (pl.col(factor) % 8)))
    model = data.fit.ols("y ~ x + size | firm + year")
    assert model.summary()["status"].item() == "collinear"
    slope = data.fit.ols("y ~ x | firm + year").coefficients()["estimate"].item()
    assert model.coefficients()["estimate"].to_list() == [pytest.approx(slope), None]


@pytest.mark.parametrize("noise_scale", [0, 1e3])
@pytest.mark.parametrize("large_variation", [1e5, 1e13])
def test_one_large_firm_with_two_factors_keeps_its_fit(noise_scale, large_variation):
    x = pl.when(firm=0).then(1e14 + large_variation * pl.col("x"))
    data = (
        generate_balanced_panel()
        .with_columns(x=x.otherwise(1e6 + 1e5 * pl.col("x")).round())
        .with_columns(noise=(noise_scale * pl.col("noise")).round())
        .with_columns(y=2 * pl.col("x") + 1000 * pl.col("year") + pl.col("noise"))
    )
    model = data.fit.ols("y ~ x | firm + year")
    # The integers are exact, so `noise` has the residuals of y, and the slope of y minus 2.
    scaled = data.with_columns((pl.col("x") - pl.col("x").first().over("firm")) / large_variation)
    peer = smf.ols("noise ~ x + C(firm) + C(year)", scaled.to_pandas()).fit()
    assert model.summary()["status", "sse"].row(0) == ("ok", pytest.approx(peer.ssr, rel=1e-4))
    slope = 2 + peer.params["x"] / large_variation
    assert model.coefficients()["estimate"].item() == pytest.approx(slope, rel=1e-7)


@pytest.mark.parametrize("absorbed", ["firm", "firm + year"])
@pytest.mark.parametrize("high_price", [9998.0, 9999.0])
def test_exact_absorbed_fit_with_one_high_price_is_perfect(absorbed, high_price):
    price = pl.when(pl.int_range(200) == 3).then(high_price).otherwise(1 + 1e-7 * pl.col("x"))
    data = generate_balanced_panel().with_columns(price=price, y=2 * price)
    model = data.fit.ols(f"y ~ price | {absorbed}")
    assert model.summary()["status", "sse"].row(0) == ("ok", 0)
    assert model.coefficients()["estimate"].item() == pytest.approx(2)


def compute_unitless_results(data, formula):
    """Return the result columns that no change of units should affect."""
    model = data.fit.ols(formula, by="case", weights="w")
    tables = [
        model.summary()["status", "df_model", "r2", "f"],
        model.coefficients()["t", "p_value"],
        model.coefficients(errors="HC1")["t", "p_value"],
        model.anova(type=2)["df", "f"],
        model.equal_slopes()["df", "f"],
        model.vif(),
    ]
    if "a + b" not in formula:
        tables.append(model.diagnostics()["leverage", "studentized", "cooks_d"])
    if "|" not in formula:
        windows = data.fit.rolling_ols(formula, window=8, by="case", weights="w")
        tables.append(windows.select("r2", pl.col("x") / pl.col("x_se")))
    return tables


@pytest.mark.parametrize("formula", [*FORMULAS.values(), "y ~ x", "y ~ x + z | a"])
def test_results_are_independent_of_units(formula):
    data = generate_precision_cases().with_columns(w=1.0 + pl.col("b"))
    expected_tables = compute_unitless_results(data, formula)
    assert {"ok", "huge values"} <= set(expected_tables[0]["status"])
    for column in "xzyw":
        for exponent in (-80, 60):
            scaled = data.with_columns(pl.col(column) * 2.0**exponent)
            actual_tables = compute_unitless_results(scaled, formula)
            for actual, expected in zip(actual_tables, expected_tables, strict=True):
                assert_frame_equal(actual, expected, rel_tol=1e-9)


@pytest.mark.parametrize("name", FORMULAS)
def test_format_1_file_keeps_withheld_groups(name, tmp_path):
    model = fx.read_model(FIXTURE_DIRECTORY / f"precision_{name}_v1.parquet")
    actual = join_summary_and_coefficients(model)
    expected = pl.read_csv(FIXTURE_DIRECTORY / f"precision_{name}_v1.csv", schema=actual.schema)
    assert expected.filter(case="exact at 2e12")["status"][0] == "huge values"
    assert_frame_equal(actual, expected, rel_tol=1e-12)
    model.write_parquet(tmp_path / "copy.parquet")
    restored = fx.read_model(tmp_path / "copy.parquet")
    assert_frame_equal(join_summary_and_coefficients(restored), actual)


@pytest.mark.parametrize("formula", FORMULAS.values())
def test_new_file_keeps_each_status(formula, tmp_path):
    model = generate_precision_cases().fit.ols(formula, by="case")
    assert model.summary().filter(case="exact at 2e12")["status"].item() == "ok"
    model.write_parquet(tmp_path / "model.parquet")
    restored = fx.read_model(tmp_path / "model.parquet")
    assert_frame_equal(
        join_summary_and_coefficients(restored), join_summary_and_coefficients(model)
    )
