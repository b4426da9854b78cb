"""The solver's rank decisions: which of several collinear columns has no coefficient."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support.interfaces import make_frame
from support.regression_cases import generate_balanced_panel

STORES = generate_balanced_panel().select(
    "x",
    y=pl.col("x") + pl.col("firm") % 4 + pl.col("noise"),
    region=pl.format("r{}", pl.col("firm") % 4 // 2),
    store=pl.format("s{}", pl.col("firm") % 4),
    g=pl.col("year") % 2,
)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 1e9), (0.1, 0), (1e12, 1e9)])
def test_rank_is_independent_of_unit_and_offset(ols, unit, offset):
    x = (pl.col("x") + offset) * unit
    z = (pl.col("x") ** 2 + offset) * unit
    data = make_frame(x=[1, 2, 3, 4, 5], y=[101, 103, 102, 105, 104]).with_columns(
        x=x, constant=0.1 * unit, multiple=pl.col("x") / 3, z=z, combination=0.3 * x + z
    )
    collinear = ols(data, ["x", "constant", "multiple", "z", "combination"])
    full_rank = ols(data, ["x", "z"])
    is_dropped = [estimate is None for estimate in collinear["estimate"]]
    assert is_dropped == [False, False, True, True, False, True]
    assert (collinear["df_model"], collinear["df_resid"]) == (2, 2)
    assert (collinear["status"], full_rank["status"]) == ("collinear", "ok")
    assert collinear["sse"] == pytest.approx(full_rank["sse"], rel=1e-11)
    assert collinear["sse"] == pytest.approx(3.6 - 2 / 7, rel=1e-5)


@pytest.mark.parametrize("by", [None, "g"])
def test_event_study_drops_last_year(backend, by):
    unit, year = np.divmod(np.arange(12), 3)
    treated = unit // 2
    y = unit + year**2 + treated * np.array([1.0, 3, 8])[year]
    data = pl.DataFrame({"id": unit, "yr": year, "treated": treated, "y": y, "g": 0})
    model = backend(data).fit.ols("y ~ C(yr):treated | id + yr", by=by)
    estimates = backend.to_polars(model.coefficients())["estimate"]
    assert estimates.to_list() == pytest.approx([-7, -5, None])
    assert backend.to_polars(model.summary())["status"].item() == "collinear"


@pytest.mark.parametrize(
    ("backend", "errors"),
    [("pandas", "classical"), ("polars", "HC1"), ("lazy", "HC3")],
    indirect=["backend"],
)
def test_nested_factors_match_fit_without_last_store(backend, errors):
    model = backend(STORES).fit.ols("y ~ region + store + x", by="g")
    actual = backend.to_polars(model.coefficients(errors=errors)).filter(g=1)
    peer = smf.ols(
        "y ~ region + I(1.0 * (store == 's1')) + I(1.0 * (store == 's2')) + x",
        STORES.filter(g=1).to_pandas(),
    ).fit(cov_type="nonrobust" if errors == "classical" else errors)
    assert actual.filter(pl.col("estimate").is_null())["term"].to_list() == ["store[T.s3]"]
    expected = np.column_stack([peer.params, peer.bse])
    np.testing.assert_allclose(actual["estimate", "std_error"].drop_nulls(), expected, 1e-9)


@pytest.mark.parametrize("absorbed", ["", " | unit"])
@pytest.mark.parametrize(
    ("absent_store", "status", "undefined_stores"),
    [("s0", "missing baseline", ["s1", "s2", "s3"]), ("s2", "collinear", ["s2"])],
)
def test_only_absent_baseline_withholds_contrasts(
    backend, absorbed, absent_store, status, undefined_stores
):
    data = STORES.with_columns(unit=pl.int_range(200) % 3)
    data = data.filter((pl.col("g") == 0) | (pl.col("store") != absent_store))
    model = backend(data).fit.ols(f"y ~ x + store{absorbed}", by="g")
    assert backend.to_polars(model.summary())["status"].to_list() == ["ok", status]
    terms = backend.to_polars(model.coefficients()).filter(pl.col("estimate").is_null())["term"]
    expected = [f"store[T.{store}]" for store in undefined_stores]
    assert [term for term in terms if term != "intercept"] == expected
