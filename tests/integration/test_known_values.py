"""Small inputs that hand-written formulas and other libraries get wrong."""

from itertools import cycle
from math import sqrt

import polars as pl
import pytest
from support.interfaces import INTERFACES, make_frame

Y4 = [1, 2, 3, 4]
CASES = {
    "rounding noise in a constant": (
        make_frame(y=[0.7] * 3, p=[0.7, 0.7, 0.8]),
        {"sst": 0, "r2": None},
    ),
    "a long constant": (
        make_frame(y=[0.1] * 301, p=[0.2] * 301),
        {"sst": 0, "explained_ratio": None},
    ),
    "large offset": (
        make_frame(y=[1e9 + 1, 1e9 + 2, 1e9 + 3], p=[1e9 + 1, 1e9 + 2, 1e9 + 4]),
        {"sst": 2, "r2": 0.5},
    ),
    "tiny scale": (make_frame(y=[0.001, 0.002, 0.003], p=[0.003, 0.002, 0.001]), {"r2": -3}),
    "tiny real variation": (make_frame(y=[1e-100, 3e-100], p=[1e-100, 2e-100]), {"r2": 0.5}),
    "unsigned wrap": (make_frame(y=[0, 10, 20], p=[16, 10, 20]).cast(pl.UInt8), {"mse": 256 / 3}),
    "integer overflow": (
        make_frame(y=[0, 100000, 200000], p=[50000, 100000, 200000]).cast(pl.Int32),
        {"mse": 2.5e9 / 3, "r2": 0.875},
    ),
    "sums over different rows": (
        make_frame(y=[1, 2, 3, 100], p=[1, 2, 4, None]),
        {"n": 3, "n_missing": 1, "sst": 2, "r2": 0.5},
    ),
    "all predictions missing": (
        make_frame(y=[1, 2, 3], p=[None] * 3),
        {"n": 0, "n_missing": 3, "sst": None, "sse": None, "ssr": None, "mse": None, "r2": None},
    ),
    "R² differs from squared correlation": (make_frame(y=[1, 2, 3], p=[11, 12, 13]), {"r2": -149}),
    "SST differs from SSR + SSE": (
        make_frame(y=Y4, p=[1, 2, 3, 5]),
        {"sst": 5, "ssr": 9, "sse": 1, "cross_term": -5, "r2": 0.8, "explained_ratio": 1.8},
    ),
    "one row": (make_frame(y=[3], p=[5]), {"sst": 0, "sse": 4, "ssr": 4, "rmse": 2, "r2": None}),
}


@pytest.mark.parametrize("case", CASES)
def test_metrics_match_known_values(interface, case):
    data, expected = CASES[case]
    actual = {name: interface(data, name, pred="p") for name in expected}
    assert actual == {
        name: value if value is None else pytest.approx(value, rel=1e-14, abs=0)
        for name, value in expected.items()
    }


def test_n_predictors_excludes_intercept(interface):
    data = make_frame(y=Y4, p=[1, 2, 3, 6])
    assert interface(data, "adj_r2", pred="p", n_predictors=1) == pytest.approx(-0.2)
    assert interface(data, "residual_se", pred="p", n_predictors=1) == pytest.approx(sqrt(2))


@pytest.mark.parametrize(("interface", "scale"), list(zip(INTERFACES, cycle([1, 10, 1e-30]))))
def test_only_sums_depend_on_weight_scale(interface, scale):
    data = make_frame(y=Y4, p=[1, 2, 3, 6], w=[scale, scale, scale, 5 * scale])

    def compute_metric(name, **options):
        return interface(data, name, pred="p", weights="w", **options)

    assert compute_metric("n") == 4
    assert compute_metric("r2") == pytest.approx(-21 / 19)
    assert compute_metric("mse") == pytest.approx(20 / 8)
    assert compute_metric("sse") / scale == pytest.approx(20)
    assert compute_metric("mse", divisor="n") / scale == pytest.approx(20 / 4)
    assert compute_metric("rmse", divisor="n") / sqrt(scale) == pytest.approx(sqrt(5))


def test_sst_and_n_need_no_prediction(interface):
    data = make_frame(y=[1, 2, 6, None])
    assert interface(data, "sst") == pytest.approx(14)
    assert (interface(data, "n"), interface(data, "n_missing")) == (3, 1)
