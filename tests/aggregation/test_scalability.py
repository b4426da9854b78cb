"""Calls with many metrics, slices or keys need neither deep recursion nor quadratic memory."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import force_batches

import fitexpr as fx

rng = np.random.default_rng(0)
ROW_COUNT = 2000
DATA = pl.DataFrame({name: rng.uniform(1, 9, ROW_COUNT) for name in ("y", "new", "old", "w")})


def test_summary_computes_hundreds_of_pinball_levels():
    levels = np.arange(1, 301) / 301
    metrics = [fx.metric("pinball", quantile=level, alias=f"q{level}") for level in levels]
    table = DATA.fit.summary("y", "new", metrics=[*metrics, "max_error"], weights="w")
    errors = (DATA["y"] - DATA["new"]).to_numpy()[:, None]
    losses = np.maximum(levels * errors, (levels - 1) * errors)
    expected = [*np.average(losses, axis=0, weights=DATA["w"]), abs(errors).max()]
    np.testing.assert_allclose(table.row(0), expected, rtol=1e-12)


def test_weighted_compare_of_four_metrics_matches_row_losses():
    options = {"baseline": "old", "weights": "w"}
    table = DATA.fit.compare("y", "new", metrics=["mae", "mse", "mape", "msle"], **options)
    y, new, old, weights = DATA.to_numpy().T
    losses = [
        [abs(y - p), (y - p) ** 2, abs(y - p) / y, (np.log1p(y) - np.log1p(p)) ** 2]
        for p in (new, old)
    ]
    expected = np.average(losses, axis=2, weights=weights)
    np.testing.assert_allclose(table["difference"], expected[0] - expected[1], rtol=1e-9)
    single = DATA.fit.compare("y", "new", metrics="msle", **options)
    assert table["low"][-1] == pytest.approx(single["low"].item(), rel=1e-9)


def make_frame_with_slices(column_count):
    columns = {f"s{i}": rng.integers(0, 4, ROW_COUNT) for i in range(column_count)}
    return DATA.with_columns(g=np.arange(ROW_COUNT) % 100, **columns), list(columns)


def test_slice_memory_is_linear(backend):
    def measure_peak_bytes(slice_count):
        frame, slices = make_frame_with_slices(slice_count)
        frame = backend(frame)
        tracemalloc.start()
        try:
            backend.to_polars(frame.fit.summary("y", "new", by="g", slices=slices, metrics="mse"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(2)  # compiles the kernels
    assert measure_peak_bytes(80) < 5 * measure_peak_bytes(20)


def test_streamed_slices_match_eager_slices(monkeypatch, tmp_path):
    frame, slices = make_frame_with_slices(3)
    frame = frame.with_columns(text=pl.col("y").floor().cast(pl.String)).sort("y")
    frame.write_parquet(tmp_path / "rows.parquet", row_group_size=300)
    force_batches(monkeypatch, 300)
    options = {"by": "g", "slices": [*slices, "text", ("text", "s0")], "totals": True}
    actual = pl.scan_parquet(tmp_path / "rows.parquet").fit.summary("y", "new", **options)
    assert_frame_equal(actual.collect(), frame.fit.summary("y", "new", **options))


def test_group_by_accepts_more_keys_than_the_recursion_limit():
    keys = {f"k{i}": [0, 1, 0] for i in range(1200)}
    frame = pl.DataFrame({"y": [1, 5, 3], "pred": 0, **keys})
    assert frame.fit.mae("y", "pred", by=list(keys))["mae"].to_list() == [2, 5]
