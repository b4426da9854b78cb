"""Tests that read sums of w² and w³ give the same result at any scale of the weights."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from support.interfaces import force_batches

import fitexpr as fx

RNG = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        "y": 0.0,
        "new": RNG.normal(size=200),
        "old": RNG.normal(size=200),
        "w": RNG.uniform(1, 2, 200),
    }
).with_columns(g=pl.int_range(200) // 50)


def compare_models(frame, **options):
    return frame.lazy().fit.compare("y", "new", baseline="old", weights="w", **options).collect()


@pytest.mark.parametrize("weight", [1e-300, 1e-170, 1e170, 1e300])
def test_equal_weights_give_paired_t_test(weight):
    expected = stats.ttest_rel(DATA["new"] ** 2, DATA["old"] ** 2).pvalue
    actual = compare_models(DATA.with_columns(w=pl.lit(weight)))["p_value"].item()
    assert actual == pytest.approx(expected, rel=1e-9)


def test_each_segment_has_separate_weight_unit():
    scaled = DATA.with_columns(pl.col("w") * np.repeat([1e-170, 1, 1e170, 1e30], 50))
    assert_frame_equal(compare_models(scaled, by="g"), compare_models(DATA, by="g"), rel_tol=1e-9)


@pytest.mark.parametrize("exponent", [-198, -70, 58, 186])
def test_batches_with_different_weight_units_merge(exponent, monkeypatch):
    """The batches' total weights lie on both sides of a boundary between two units."""
    data = DATA.with_columns(pl.col("w") * np.repeat([0.25, 2, 0.5, 1], 50))
    expected = compare_models(data)
    force_batches(monkeypatch, 50)
    actual = compare_models(data.with_columns(pl.col("w") * 2.0**exponent))
    assert_frame_equal(actual, expected, rel_tol=1e-9)


def test_weight_unit_survives_storage(tmp_path):
    def explain_change(factor):
        data = DATA.with_columns(pl.col("w") * factor)
        before, after = (
            part.fit.moments("y", "new", weights="w", metrics="mse")
            for part in data.iter_slices(100)
        )
        before.write_parquet(tmp_path / "state")
        return fx.explain_change(fx.read_moments(tmp_path / "state"), after)

    actual = explain_change(1e-170)
    assert actual["verdict"].item() == "unclear"
    assert_frame_equal(actual, explain_change(1.0), rel_tol=1e-9)


def test_underflow_of_squared_losses_is_untestable():
    result = compare_models(DATA.with_columns(pl.col("new", "old") * 1e-100))
    assert result["verdict", "reason"].row(0) == ("untestable", "the standard error is undefined")
