"""The documented accuracy bound, tested against exact arithmetic."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.exact import (
    assert_accurate,
    compute_exact_sums,
    compute_expression_tolerance,
    draw_ill_conditioned_frame,
)
from support.interfaces import (
    EXPRESSION_INTERFACES,
    call_expr_lazy_agg,
    call_function,
    call_lazy_by,
    call_polars_by,
    make_frame,
)


def compute_frame_sums(data, is_weighted):
    return compute_exact_sums(data["y"], data["p"], data["w"] if is_weighted else None)


def assert_interface_accurate(interface, data, is_weighted, sums):
    uses_polars_variance = interface in EXPRESSION_INTERFACES and not is_weighted
    weights = {"weights": "w"} if is_weighted else {}
    tolerance = compute_expression_tolerance(sums) if uses_polars_variance else 1e-12
    assert_accurate(lambda name: interface(data, name, pred="p", **weights), sums, tolerance)


@settings(max_examples=12)
@given(data=draw_ill_conditioned_frame(), is_weighted=st.booleans())
def test_every_interface_meets_accuracy_bound(interface, data, is_weighted):
    assert_interface_accurate(interface, data, is_weighted, compute_frame_sums(data, is_weighted))


@settings(max_examples=500)
@given(data=draw_ill_conditioned_frame(), is_weighted=st.booleans())
def test_kernel_meets_accuracy_bound(data, is_weighted):
    assert_interface_accurate(
        call_function, data, is_weighted, compute_frame_sums(data, is_weighted)
    )


def make_large_frame(kind, row_count=1_200_000):
    """Return a frame with few distinct values, so that rounding errors do not cancel."""
    y = np.where(np.arange(row_count) % 3 == 0, 0.1, 0.7)
    w = np.full(row_count, 0.1)
    if kind == "offset":
        y += 1e9
    elif kind == "step":
        y = np.where(np.arange(row_count) < 64, 1e3 / 3, 0.1)
    elif kind == "low-weight outlier first":
        y[0], w[0] = 1e15, 1e-40
    elif kind == "high-weight row first":
        w[0] = 1e12
    return make_frame(y=y, p=y + 0.1, w=w)


@cache
def compute_large_frame_sums(kind, is_weighted):
    return compute_frame_sums(make_large_frame(kind), is_weighted)


@pytest.mark.parametrize(
    "interface", [call_function, call_polars_by, call_lazy_by, call_expr_lazy_agg]
)
@pytest.mark.parametrize(
    "kind", ["offset", "step", "low-weight outlier first", "high-weight row first"]
)
def test_rounding_error_does_not_grow_with_row_count(interface, kind):
    is_weighted = kind.endswith("first")
    sums = compute_large_frame_sums(kind, is_weighted)
    assert_interface_accurate(interface, make_large_frame(kind), is_weighted, sums)


def test_results_are_bitwise_independent_of_chunking():
    rng = np.random.default_rng(0)
    data = make_frame(y=rng.normal(size=400_000), p=rng.normal(size=400_000))
    data = data.with_columns(g=pl.int_range(pl.len()) % 7)
    chunked = pl.concat([data[:1001], data[1001:300_000], data[300_000:]], rechunk=False)
    assert data.fit.summary("y", "p", by="g").equals(chunked.fit.summary("y", "p", by="g"))
