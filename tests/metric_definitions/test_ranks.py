"""The rank metrics, on ties, weights and extreme values."""

from math import inf

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from support.interfaces import make_frame

import fitexpr as fx

rng = np.random.default_rng(9)
GENERATORS = {
    "normal": lambda n: rng.normal(size=n),
    "ties": lambda n: rng.choice([-inf, -1.0, -0.0, 0.0, 2.0, inf], n),
    "last bits": lambda n: 1e9 + rng.integers(0, 900, n) * np.spacing(1e9),
    "every size": lambda n: rng.normal(size=n) * 10.0 ** rng.integers(-300, 300, n),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(("row_count", "group_count"), [(300, 7), (90_000, 1), (90_000, 40)])
def test_spearman_matches_scipy(kind, row_count, group_count):
    data = pl.DataFrame(
        {
            "g": rng.integers(0, group_count, row_count),
            "y": GENERATORS[kind](row_count),
            "p": GENERATORS[kind](row_count),
        }
    )
    parts = data.sort("g").partition_by("g")
    expected = [
        np.corrcoef(stats.rankdata(part["y"]), stats.rankdata(part["p"]))[0, 1] for part in parts
    ]
    assert data.fit.spearman("y", "p", by="g")["spearman"].to_list() == pytest.approx(
        expected, abs=1e-12
    )


def test_gini_of_binary_truth_matches_auc():
    y, p, w = rng.integers(0, 2, 500), rng.integers(0, 9, 500), rng.random(500)
    assert fx.gini(y, p, weights=w) == pytest.approx(2 * roc_auc_score(y, p, sample_weight=w) - 1)


@pytest.mark.parametrize("metric", [fx.spearman, fx.gini])
def test_weights_repeat_rows_regardless_of_order_and_offset(metric):
    y, p, w = rng.integers(0, 5, (3, 200))
    expected, order = metric(y.repeat(w), p.repeat(w)), rng.permutation(200)
    assert metric(y[order] + 1e12, p[order], weights=w[order] * 1e-9) == pytest.approx(
        expected, abs=1e-12
    )


@pytest.mark.parametrize(
    ("y", "p", "spearman", "gini"),
    [
        ([1, 2, 3], [0.7] * 3, None, 0),
        ([0.7] * 3, [1, 2, 3], None, None),
        ([1, 2, inf], [3, 2, -inf], -1, None),
        ([1, 2, 3], [3, 2, None], -1, -1),
        ([1], [None], None, None),
    ],
)
def test_degenerate_groups(engine, y, p, spearman, gini):
    data = make_frame(y=y, p=p)
    assert (engine(data, "spearman", pred="p"), engine(data, "gini", pred="p")) == (
        spearman,
        gini,
    )


def test_rank_metrics_cannot_merge():
    with pytest.raises(ValueError, match="gini cannot merge"):
        make_frame(y=[1], p=[1]).fit.moments("y", "p", metrics="gini")
