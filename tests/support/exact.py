"""Sums of squares in exact arithmetic, and the accuracy bound that is tested against them."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import polars as pl
from hypothesis import strategies as st

from support.interfaces import make_frame


def compute_exact_sums(truth, pred, weights=None):
    """Return the count, weight, mean and sums of squares of the usable rows, as fractions."""
    row_counts = Counter(
        zip(truth, pred, [1] * len(truth) if weights is None else weights, strict=True)
    )
    rows = [
        (Fraction(y), Fraction(p), Fraction(w) * count, count)
        for (y, p, w), count in row_counts.items()
        if all(value is not None and not math.isnan(value) for value in (y, p, w)) and w != 0
    ]
    if not rows:
        return {"n": 0}
    weight = sum(w for _, _, w, _ in rows)
    mean = sum(w * y for y, _, w, _ in rows) / weight
    return {
        "n": sum(row[3] for row in rows),
        "weight": weight,
        "mean": mean,
        "sst": sum(w * (y - mean) ** 2 for y, _, w, _ in rows),
        "ssr": sum(w * (p - mean) ** 2 for _, p, w, _ in rows),
        "sse": sum(w * (y - p) ** 2 for y, p, w, _ in rows),
        "cross_term": 2 * sum(w * (y - p) * (p - mean) for y, p, w, _ in rows),
    }


def compute_expression_tolerance(sums):
    """Return the first-order bound of a running variance, capped at the documented 1e-6."""
    if not sums.get("sst"):
        return 1e-12
    offset = abs(sums["mean"]) / math.sqrt(sums["sst"] / sums["weight"])
    return min(1e-6, max(1e-12, 1e-16 * (sums["n"] + 10) * (1 + offset)))


def assert_accurate(compute, sums, tolerance=1e-12):
    """Assert that `compute(metric_name)` is within the documented bound of the exact `sums`."""
    assert compute("n") == sums["n"]
    if not sums["n"]:
        assert [compute(name) for name in ("sst", "sse", "r2")] == [None] * 3
        return
    total_ss = sums["sst"] + sums["sse"]
    scales = {"sst": sums["sst"], "sse": sums["sse"], "ssr": total_ss, "cross_term": total_ss}
    for name, scale in scales.items():
        assert abs(Fraction(compute(name)) - sums[name]) <= Fraction(tolerance) * scale, name
    if sums["sst"] == 0:
        assert compute("r2") is None
    else:
        r2 = 1 - sums["sse"] / sums["sst"]
        assert abs(Fraction(compute("r2")) - r2) <= Fraction(tolerance) * max(1, abs(r2))


@st.composite
def draw_ill_conditioned_frame(draw):
    """Draw a chunked frame with a large offset, an outlier, extreme weights and missing values."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    row_count = draw(st.sampled_from([1, 2, 3, 10, 70, 150]))
    y = draw(st.sampled_from([0, 1e6, -1e9, 1e13])) + rng.normal(size=row_count)
    error_scale = draw(st.sampled_from([1e-6, 1, 1e4]))
    p = y + error_scale * rng.normal(draw(st.sampled_from([0, 5])), 1, row_count)
    w = 10 ** (draw(st.sampled_from([0, 1, 20])) * rng.uniform(-1, 1, row_count))
    outlier = draw(st.sampled_from([0, row_count // 2, row_count - 1]))
    y[outlier] += draw(st.sampled_from([0, 1e4, 1e15]))
    w[outlier] *= draw(st.sampled_from([1, 0, 1e-40, 1e40]))
    for column in (y, p, w):
        column[rng.random(row_count) < draw(st.sampled_from([0, 0.1]))] = np.nan
    data = make_frame(y=y, p=p, w=w)
    order = draw(st.sampled_from([None, "y", "w"]))
    if order:
        data = data.sort(order)
    split = draw(st.integers(0, row_count))
    return pl.concat([data[:split], data[split:].fill_nan(None)], rechunk=False)
