"""Centered metrics as unweighted polars expressions, against exact arithmetic."""

import math
from fractions import Fraction
from itertools import cycle

import numpy as np
import polars as pl
import pytest
from support.interfaces import (
    EXPRESSION_INTERFACES,
    call_expr_agg,
    call_expr_rolling,
    call_expr_select,
)

import fitexpr as fx
from fitexpr.backends.polars.variance import ColumnStatistics, build_variance_aggregates

TOLERANCE = 1e-6
METRICS = ["sst", "ssr", "r2", "corr", "ccc", "kge", "explained_variance", "calibration_slope"]
OFFSETS = [0, 1e3, 1e6, 1e9, -1e11, 1e13, 2.0**20, 2.0**40, -(2.0**44), 1.5 * 2.0**40, 2.0**52]


def compute_exact_metrics(data):
    """Return `METRICS` from exact integer sums. Only the final square roots are rounded."""
    values = data.select("y", "p").to_numpy().T
    exponent = int(np.frexp(values)[1].min()) - 53
    truth, pred = (np.array(list(map(int, np.ldexp(row, -exponent))), object) for row in values)
    row_count, unit = len(truth), Fraction(2) ** exponent

    def sum_centered_products(first, second):
        return (first.dot(second) - Fraction(first.sum() * second.sum(), row_count)) * unit**2

    sst, pred_ss = sum_centered_products(truth, truth), sum_centered_products(pred, pred)
    co_moment, gap = sum_centered_products(truth, pred), pred - truth
    bias_ss, corr = gap.sum() ** 2 * unit**2 / row_count, co_moment / math.sqrt(sst * pred_ss)
    kge_terms = corr - 1, math.sqrt(pred_ss / sst) - 1, gap.sum() / truth.sum()
    return {
        "sst": sst,
        "ssr": pred_ss + bias_ss,
        "r2": 1 - gap.dot(gap) * unit**2 / sst,
        "corr": corr,
        "ccc": 2 * co_moment / (sst + pred_ss + bias_ss),
        "kge": 1 - math.hypot(*kge_terms),
        "explained_variance": (2 * co_moment - pred_ss) / sst,
        "calibration_slope": co_moment / pred_ss,
    }


def make_sorted_data(offset, row_count, *, shape="normal", pred_offset=None):
    """Return a sorted truth, which is the worst order for a running variance, with sd near 1."""
    rng = np.random.default_rng(0)
    is_normal = shape == "normal"
    signal = np.sort(rng.normal(size=row_count)) if is_normal else np.linspace(-1, 2, row_count)
    pred = (offset if pred_offset is None else pred_offset) + (signal + rng.normal(size=row_count))
    return pl.DataFrame({"y": offset + signal, "p": pred, "g": 0})


def evaluate_in_each_context(data, metrics=METRICS):
    summary = pl.col("y").fit.summary("p", metrics=metrics)
    return [
        table.lazy().head(1).collect()["summary"].item()
        for frame in (data, data.lazy())
        for table in (
            frame.select(summary),
            frame.group_by("g").agg(summary),
            frame.select(summary.over("g")),
        )
    ]


def assert_exact_in_each_context(data):
    expected = {name: float(value) for name, value in compute_exact_metrics(data).items()}
    for actual in evaluate_in_each_context(data):
        assert actual == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize(("offset", "shape"), list(zip(OFFSETS, cycle(["normal", "ramp"]))))
def test_centered_metrics_match_exact_arithmetic_at_any_offset(offset, shape):
    assert_exact_in_each_context(make_sorted_data(offset, 30_000, shape=shape))


@pytest.mark.parametrize(
    ("offset", "pred_offset"), [(1e9, 0), (0, -1e9), (1e13, 1.5e13), (2.0**40, 1.3e12), (1e9, -1e9)]
)
def test_centered_metrics_match_exact_arithmetic_for_unequal_offsets(offset, pred_offset):
    assert_exact_in_each_context(make_sorted_data(offset, 30_000, pred_offset=pred_offset))


@pytest.mark.parametrize("pred_scale", [1e-6, 3, -1e9])
def test_centered_metrics_match_exact_arithmetic_for_unequal_units(pred_scale):
    data = make_sorted_data(1e12, 30_000)
    assert_exact_in_each_context(data.with_columns(pl.col("p") * pred_scale))


@pytest.mark.parametrize("interface", EXPRESSION_INTERFACES)
@pytest.mark.parametrize("offset", [-1e13, 2.0**44])
def test_each_interface_matches_exact_arithmetic_with_missing_rows(interface, offset):
    data = make_sorted_data(offset, 200).drop("g")
    expected = compute_exact_metrics(data)
    data = pl.concat([pl.DataFrame({"y": [0.5, None], "p": [np.nan, 3.0]}), data])
    for name in ("sst", "r2", "kge"):
        assert interface(data, name, pred="p") == pytest.approx(
            float(expected[name]), rel=TOLERANCE
        )


@pytest.mark.parametrize("step", [1, 2**20, 2**26, 2**30, 2**32])
@pytest.mark.parametrize("start", [5 * 2**50, 2**52 - 500_000])
def test_sst_of_long_ramp_is_defined_at_every_width(start, step):
    row_count = 1_000_000
    data = pl.select(y=(start + pl.int_range(row_count) * step).cast(pl.Float64), g=0)
    expected = step**2 * row_count * (row_count**2 - 1) / 12
    for frame in (data, data.lazy()):
        actual = frame.group_by("g").agg(fx.sst("y")).lazy().collect()["sst"].item()
        assert actual == pytest.approx(expected, rel=TOLERANCE)


def test_groups_at_different_offsets_are_estimated_independently():
    groups = [make_sorted_data(offset, 500) for offset in OFFSETS]
    data = pl.concat(group.with_columns(g=index) for index, group in enumerate(groups))
    actual = data.sample(fraction=1, shuffle=True, seed=0).group_by("g").agg(fx.corr("y", "p"))
    expected = [compute_exact_metrics(group)["corr"] for group in groups]
    assert actual.sort("g")["corr"].to_list() == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("interface", [call_expr_select, call_expr_agg, call_expr_rolling])
@pytest.mark.parametrize("offset", [0, 1e4, -1e11, 2.0**40])
def test_scaling_by_power_of_two_scales_results_exactly(interface, offset):
    data = make_sorted_data(offset, 100).drop("g")
    for name, degree in (("sst", 2), ("r2", 0), ("corr", 0)):
        unscaled = interface(data, name, pred="p")
        for scale in (2.0**-201, 2.0, 2.0**150):
            assert interface(data * scale, name, pred="p") == unscaled * scale**degree


def test_covariance_is_undefined_where_no_estimate_has_six_digits():
    """`p - y` rounds `p` away, and polars' `cov` drifts with the offset of `y`."""
    data = make_sorted_data(1e13, 30_000, pred_offset=0).with_columns(pl.col("p") * 1e-6)
    expected_sst = pytest.approx(float(compute_exact_metrics(data)["sst"]), rel=TOLERANCE)
    for actual in evaluate_in_each_context(data, ["sst", "corr"]):
        assert actual == {"sst": expected_sst, "corr": None}


@pytest.mark.parametrize(("row_count", "is_defined"), [(10**6, True), (10**8, False)])
def test_variance_with_distant_outlier_is_undefined_only_at_100_million_rows(row_count, is_defined):
    """The aggregates are those of one 0 among `row_count` values of 1e9."""
    data = pl.DataFrame({"y": [0.0, 1e9]}).select(**build_variance_aggregates(pl.col("y")))
    outlier_fraction = 1 / row_count
    data = data.with_columns(
        mean=1e9 * (1 - outlier_fraction), var=1e18 * outlier_fraction * (1 - outlier_fraction)
    )
    with np.errstate(all="ignore"):
        statistics = ColumnStatistics(data.to_dict(), np.array([float(row_count)]))
    assert np.isfinite(statistics.variance.mask_inaccurate()).item() == is_defined


@pytest.mark.parametrize("name", ["*", "^y$"])
def test_column_name_is_not_expanded_as_pattern(name):
    data = pl.DataFrame({name: [1, 2, 3], "y": [0, 0, 9]})
    assert data.select(fx.sst(name)).rows() == [(2.0,)]


def test_metrics_without_centered_moments_take_one_aggregate():
    plan = make_sorted_data(0, 3).lazy().group_by("g").agg(fx.rmse("y", "p")).explain()
    assert [plan.count(f".{name}()") for name in ("mean", "sum", "var", "min")] == [1, 0, 0, 0]
