"""Assignment of rows to the bins of `fx.bins`."""

import numpy as np
import polars as pl
import pytest

import fitexpr as fx


@pytest.mark.parametrize("edge_count", [1, 2, 3, 4, 7, 8, 100])
def test_bin_sizes_match_searchsorted(edge_count):
    edges = np.arange(edge_count, dtype=np.float64)
    values = np.random.default_rng(0).integers(-2, 2 * edge_count + 2, 5000) / 2
    values = np.append(values, [-np.inf, np.inf])
    df = pl.DataFrame({"x": np.append(values, np.nan), "y": 1})
    expected = [*np.bincount(np.searchsorted(edges, values)), 1]
    assert df.fit.n("y", by=fx.bins("x", edges))["n"].to_list() == expected
