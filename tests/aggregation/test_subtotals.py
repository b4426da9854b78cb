"""Subtotals, which are computed by merging states."""

from math import sqrt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import make_frame
from support.key_cases import TWO_MODELS


def test_total_pools_rows_instead_of_averaging_metrics(backend):
    data = make_frame(g=pl.Series([1, 1, None, None]), y=[0, 0, 0, 0], p=[0, 0, 0, 2])
    table = backend.to_polars(
        backend(data).fit.summary("y", "p", by="g", metrics="rmse", totals=True)
    )
    assert table.rows() == [(1, "", 0), (None, "", sqrt(2)), (None, "g", 1)]


@pytest.mark.parametrize(
    ("totals", "levels"),
    [
        (True, ["abc", ""]),
        ("rollup", ["abc", "ab", "a", ""]),
        ("cube", [*"abc ab ac bc a b c".split(), ""]),
    ],
)
def test_subtotals_match_summaries_by_remaining_keys(backend, totals, levels):
    rng = np.random.default_rng(4)
    y = 1e9 + rng.normal(size=300)
    keys = {
        "a": rng.integers(0, 3, 300),
        "b": rng.choice(["x", "z"], 300),
        "c": rng.random(300) < 0.5,
    }
    data = pl.DataFrame({**keys, "y": y, "p": y + rng.normal(size=300), "w": rng.random(300)})
    options = {"metrics": ["n", "sst", "r2", "corr", "mae", "max_error"], "weights": "w"}
    table = backend.to_polars(
        backend(data).fit.summary("y", "p", by=list("abc"), totals=totals, **options)
    )
    assert table.dtypes[:3] == data.dtypes[:3]
    assert table["pooled"].n_unique() == len(levels)
    assert table["pooled"][-1] == "a, b, c"
    for level in levels:
        pooled = [key for key in "abc" if key not in level]
        actual = table.filter(pooled=", ".join(pooled)).drop("pooled", *pooled)
        expected = data.fit.summary("y", "p", by=list(level), **options)
        assert_frame_equal(actual, expected, rel_tol=1e-12, abs_tol=1e-13)


def test_total_restricts_models_to_common_cases(backend):
    table = backend.to_polars(
        backend(TWO_MODELS).fit.summary(
            "y", ["zed", "shy"], by="g", totals=True, metrics=["n", "n_missing", "sse"]
        )
    )
    assert table.filter(pooled="g").drop("g", "pooled").rows() == [
        ("zed", 3, 4, 1),
        ("shy", 3, 4, 0),
    ]


def test_within_r2_excludes_variance_between_segments(backend):
    data = make_frame(g=[1, 1, 2, 2], y=[0, 2, 100, 102], p=[1, 1, 101, 101])
    table = backend(data).fit.summary("y", "p", by="g", metrics=["r2", "within_r2"], totals=True)
    assert backend.to_polars(table).row(-1)[2:] == pytest.approx((1 - 4 / 10004, 0))


def test_subtotal_of_median_raises(backend):
    with pytest.raises(ValueError, match="median_ae cannot merge"):
        backend(TWO_MODELS).fit.summary(
            "y", "zed", by="g", metrics=["mae", "median_ae"], totals=True
        )


@pytest.mark.parametrize("key", ["g", "pooled"])
@pytest.mark.parametrize("options", [{}, {"across": "unit"}, {"slices": "unit"}])
def test_compare_marks_pooled_rows_like_summary(backend, key, options):
    frame = pl.DataFrame({key: ["a", None] * 6, "unit": [0, 1, 2] * 4, "y": range(12), "pred": 1})
    fit, options = backend(frame).fit, {"by": key, "totals": True, **options}
    actual = backend.to_polars(fit.compare("y", "pred", baseline="unit", **options))
    expected = backend.to_polars(fit.summary("y", "pred", metrics="n", **options))
    columns = expected.columns[: expected.columns.index("n") + 1]
    assert_frame_equal(actual[:, : len(columns)], expected[columns])
