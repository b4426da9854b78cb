"""Tweedie deviances and D², against 120-digit arithmetic."""

from decimal import Decimal, localcontext
from math import inf, nan
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk
from support.interfaces import call_expr_select, call_function, make_frame

import fitexpr as fx

ULP = 2.0**-52
POWERS = [-3, -1e-12, 1, 1 + ULP, 1 + 1e-8, 1.5, 2 - 1e-8, 2 - ULP, 2, 2 + 2 * ULP, 3, 20]
FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "state_v1_terms.parquet"


def compute_exact_total_deviance(truths, preds, weights, power):
    def compute_half_deviance(y, mu):
        if p == 1:
            return (y * (y / mu).ln() if y else 0) - y + mu
        if p == 2:
            return (mu / y).ln() + y / mu - 1
        first = max(y, 0) ** (2 - p) / ((1 - p) * (2 - p))
        return first - y * mu ** (1 - p) / (1 - p) + mu ** (2 - p) / (2 - p)

    with localcontext(prec=120):
        p, rows = Decimal(power), zip(truths, preds, weights, strict=True)
        return 2 * sum(
            Decimal(w) * compute_half_deviance(Decimal(y), Decimal(mu)) for y, mu, w in rows
        )


def compute_exact_mean_deviance(y, p, power):
    return float(compute_exact_total_deviance(y, p, [1] * len(y), power) / len(y))


def compute_exact_d2(y, p, w, power):
    with localcontext(prec=120):
        mean = sum(Decimal(a) * Decimal(b) for a, b in zip(y, w, strict=True))
        mean /= sum(map(Decimal, w))
    return float(
        1
        - compute_exact_total_deviance(y, p, w, power)
        / compute_exact_total_deviance(y, [mean] * len(y), w, power)
    )


def test_deviance_is_accurate_at_powers_near_0_1_and_2(engine_or_merge):
    y, p = [1, 2, 7], [0.5, 3, 5]
    for power in (-1e-300, 1 + ULP, 2 - ULP, 2 + 2 * ULP):
        actual = engine_or_merge(make_frame(y=y, p=p), "tweedie_deviance", pred="p", power=power)
        assert actual == pytest.approx(compute_exact_mean_deviance(y, p, power), rel=1e-13, abs=0)


@pytest.mark.parametrize("interface", [call_function, call_expr_select])
@pytest.mark.parametrize("power", POWERS)
def test_unit_deviance_is_accurate_at_every_relative_error(interface, power):
    relative_errors = [
        1e-13,
        1e-5,
        0.0009,
        0.0011,
        0.006,
        0.007,
        0.0099,
        0.0101,
        0.0199,
        0.0201,
        0.3,
        9,
        1e7,
    ]
    truths = [3.7 * (1 + error) ** sign for error in relative_errors for sign in (1, -1)]
    for y in truths + [0] * (power < 2) + [-2] * (power < 0):
        actual = interface(make_frame(y=[y], p=[3.7]), "tweedie_deviance", pred="p", power=power)
        assert actual == pytest.approx(
            compute_exact_mean_deviance([y], [3.7], power), rel=1e-12, abs=0
        ), y


@pytest.mark.parametrize("interface", [call_function, call_expr_select])
@pytest.mark.parametrize(
    ("y", "p", "power"),
    [
        *((1, 1e-200, -1), (1e-200, 1, -1), (1, 1e-320, 1), (1, 1e-320, 1.5), (1e-320, 1e9, 1)),
        *((1e-200, 1e200, 2), (1e-200, 1e200, 3), (1e-199, 1e-200, 3), (1, 1e9, 60)),
        *((1e200, 1, -1), (1, 1e-200, 4), (1, 1e-320, 2)),
    ],
)
def test_deviance_overflows_only_if_result_does(interface, y, p, power):
    actual = interface(make_frame(y=[y], p=[p]), "tweedie_deviance", pred="p", power=power)
    assert actual == pytest.approx(compute_exact_mean_deviance([y], [p], power), rel=1e-12, abs=0)


def test_deviance_of_huge_and_infinite_predictions(engine):
    assert engine(make_frame(y=[1e200], p=[1e200]), "tweedie_deviance", pred="p", power=-1) == 0
    for power in (-1, 1, 1.5, 2):
        assert engine(make_frame(y=[1], p=[inf]), "tweedie_deviance", pred="p", power=power) == inf


def make_nearly_constant_case(relative_sd, power, weighted):
    rng = np.random.default_rng(0)
    y = 1234.5 * (1 + relative_sd * rng.exponential(size=14))
    p, w = (
        y + 617 * relative_sd * rng.random(14),
        rng.uniform(0.1, 9, 14) if weighted else np.ones(14),
    )
    return make_frame(y=y, p=p, w=w), compute_exact_d2(y, p, w, power)


NEARLY_CONSTANT_CASES = [
    (power, weighted, *make_nearly_constant_case(10.0**-digits, power, weighted))
    for digits in (-1, 1, 2, 3, 4, 5, 7, 10, 14)
    for power, weighted in [(-1, False), (1, True), (1 + 1e-9, False), (2, False), (3, True)]
]


def test_d2_is_accurate_for_nearly_constant_truth(engine_or_merge):
    for power, weighted, data, expected in NEARLY_CONSTANT_CASES:
        weights = {"weights": "w"} if weighted else {}
        actual = engine_or_merge(data, "d2_tweedie", pred="p", power=power, **weights)
        assert actual == pytest.approx(expected, rel=1e-12, abs=1e-12), (power, data["y"].std())


@pytest.mark.parametrize(("power", "first"), [(1, 0), (1.5, 0), (-1, 0), (-1, -3)])
def test_d2_merges_parts_with_nonpositive_mean(engine_or_merge, power, first):
    y, p = [first] * 4 + [2, 30, 1, 0], [1, 2, 1, 1, 3, 20, 2, 1]
    data = make_frame(y=[*y, 9, None], p=[*p, None, 9])
    expected = compute_exact_d2(y, p, [1] * 8, power)
    assert engine_or_merge(data, "d2_tweedie", pred="p", power=power) == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.parametrize("y", [[0.7] * 9, [0] * 9, [1, 2, -1], [1, 2, inf], [None]])
def test_d2_is_undefined_without_null_deviance(engine_or_merge, y):
    assert (
        engine_or_merge(make_frame(y=y, p=[1] * len(y)), "d2_tweedie", pred="p", power=1.5) is None
    )


def test_multithreaded_d2_with_other_losses():
    data, expected = make_nearly_constant_case(1e-4, 1.5, weighted=True)
    repeated = pl.concat([data] * 30_000).with_columns(g=pl.int_range(pl.len()) // 140_000)
    options = {"metrics": ["max_error", "d2_tweedie", "mae"], "power": 1.5, "weights": "w"}
    table = repeated.fit.summary("y", "p", by="g", totals=True, **options)
    assert table["d2_tweedie"].to_list() == pytest.approx([expected] * 4, rel=1e-12)
    assert set(table["max_error"]) == {(data["p"] - data["y"]).max()}


def test_d2_confidence_interval_matches_jackknife():
    rng = np.random.default_rng(1)
    y = rng.gamma(3, 2, 30)
    new, old = (y * rng.lognormal(0, sd, 30) for sd in (0.2, 0.3))
    gains = [
        np.subtract(*(sk.d2_tweedie_score(y[mask], p[mask], power=1) for p in (new, old)))
        for mask in ~np.eye(30, dtype=bool)
    ]
    t_quantile_29_df = 2.045229642132703
    table = make_frame(y=y, new=new, old=old).fit.compare(
        "y", "new", baseline="old", metric="d2_tweedie", power=1
    )
    half_width = t_quantile_29_df * np.sqrt(29 * np.var(gains))
    assert (table["high"] - table["difference"]).item() == pytest.approx(half_width, rel=1e-9)


FORMAT_1_ROWS = make_frame(
    g=[1, 1, 1, 2, 2, 2, 3, 3],
    y=[1, 2, 7, 10001, 10002, 10005, 0, 0],
    p=[0.5, 3, 5, 10002, 10002, 10004, 1, 2],
    s=[2, None, 2, 4, 4, 4, 1, 1],
)
FORMAT_1_OPTIONS = {"by": "g", "metrics": ["d2_tweedie", "mase"], "power": 1.5, "scale": "s"}


def test_format_1_state_gives_released_d2():
    """The file is `FORMAT_1_ROWS.fit.moments("y", "p", **FORMAT_1_OPTIONS)` of fitexpr 0.1."""
    table = fx.read_moments(FORMAT_1_PATH).summary(metrics="d2_tweedie", power=1.5, totals=True)
    released = [0.6947890280025308, 0.7692319445740645, nan, 0.9927845573224758]
    np.testing.assert_allclose(table["d2_tweedie"], released, rtol=1e-14)


def test_format_1_state_adds_to_current_state(tmp_path):
    new_rows = FORMAT_1_ROWS.with_columns(pl.col("y") * 2)
    new_rows.fit.moments("y", "p", **FORMAT_1_OPTIONS).write_parquet(tmp_path / "new")
    old, new = fx.read_moments(FORMAT_1_PATH), fx.read_moments(tmp_path / "new")
    options = {"metrics": ["n", "d2_tweedie", "mase"], "power": 1.5}
    expected = pl.concat([FORMAT_1_ROWS, new_rows]).fit.summary("y", "p", scale="s", **options)
    assert new.summary(by=[], **options)["n_scale"].item() == 7
    for state in (old + new, new + old):
        actual = state.summary(by=[], **options).row(0, named=True)
        assert actual == pytest.approx(expected.drop("n_scale").row(0, named=True), rel=1e-12)
    with pytest.raises(ValueError, match=r"did not keep count\(present,scale\)"):
        old.summary(metrics="n_scale")
