"""LazyFrames: deferred execution, streaming and pushdown."""

import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal
from support.distributed_cases import SUMMARIES, assert_frames_close, generate_edge_case_frame
from support.interfaces import force_batches

import fitexpr as fx

DATA = generate_edge_case_frame()
SMALL_FRAME = pl.DataFrame({"g": [1, 1, 1, 2], "y": [1, 2, 3, 9], "p": [1, 2, 4, 9]})


@pytest.fixture
def scan(tmp_path, monkeypatch):
    force_batches(monkeypatch, 250)
    DATA.write_parquet(tmp_path / "rows.parquet", row_group_size=400)
    return pl.scan_parquet(tmp_path / "rows.parquet")


@pytest.mark.parametrize("options", SUMMARIES)
def test_batched_scan_summary_matches_eager(scan, options):
    assert_frames_close(
        scan.fit.summary("y", **options).collect(), DATA.fit.summary("y", **options)
    )


def test_batched_scan_moments_anova_and_ols_match_eager(scan):
    options = {"by": "g", "weights": "w"}
    assert_frames_close(
        scan.fit.moments("y", "p", **options).summary(), DATA.fit.summary("y", "p", **options)
    )
    assert_frames_close(
        scan.fit.anova("y", "k", **options).collect(), DATA.fit.anova("y", "k", **options)
    )
    lazy_model, eager_model = (data.fit.ols("y", ["x", "k"], **options) for data in (scan, DATA))
    assert_frames_close(lazy_model.coefficients().collect(), eager_model.coefficients())


@pytest.mark.filterwarnings("ignore:`register_io_source` is considered unstable")
def test_projection_and_predicate_are_pushed_to_scan():
    pushdowns = []

    def scan_rows(columns, predicate, *_):
        pushdowns.append((set(columns), set(predicate.meta.root_names())))
        yield DATA.filter(predicate)[columns]

    scan = register_io_source(scan_rows, schema=DATA.schema).filter(pl.col("k") > 0)
    actual = scan.fit.summary("y", "p", by="g").filter(g="b").collect()
    assert pushdowns == [({"g", "k", "y", "p"}, {"g", "k"})]
    assert_frames_close(actual, DATA.filter(pl.col("k") > 0, g="b").fit.summary("y", "p", by="g"))


def test_filter_after_totals_is_not_pushed_down(scan):
    options, predicate = {"by": "g", "totals": True}, pl.col("g").is_null()
    actual = scan.fit.summary("y", "p", **options).filter(predicate).collect()
    assert_frames_close(actual, DATA.fit.summary("y", "p", **options).filter(predicate))


def test_lazy_result_is_deferred_and_composes_with_queries():
    calls = []
    instrumented = SMALL_FRAME.lazy().map_batches(
        lambda batch: calls.append(1) or batch, schema=SMALL_FRAME.schema
    )
    query = instrumented.fit.summary("y", "p", by="g")
    assert not calls
    assert query.filter(pl.col("n") > 1).select("r2").collect().rows() == [(0.5,)]
    assert query.head(1).collect()["g"].to_list() == [1]
    assert query.select(pl.len()).collect().item() == 2
    assert SMALL_FRAME.lazy().join(query, on="g").collect()["n"].sort().to_list() == [1, 3, 3, 3]


def test_lazy_expression_reads_rows_across_batches(monkeypatch):
    force_batches(monkeypatch, 1100)
    data = pl.select(y=pl.int_range(2500)).with_columns(g=(pl.col("y") // 999).cast(str))
    arguments = {"pred": pl.col("y").shift(), "by": "g"}
    assert_frame_equal(
        data.lazy().fit.summary("y", **arguments).collect(), data.fit.summary("y", **arguments)
    )


@pytest.mark.parametrize("z", [pl.col("z") * 2, pl.col("z") - pl.col("z").mean() + 4], ids=range(2))
def test_bins_of_expression_as_predictor_are_computed_on_whole_frame(z):
    """The groups have different means of `z`, so evaluating it within them would move rows."""
    frame = pl.DataFrame({"g": [0] * 4 + [1] * 4, "z": [0, 0, 1, 3, 1, 3, 4, 4]}).with_columns(
        y=pl.int_range(pl.len()) ** 2, precomputed=z
    )
    for compute_table in (
        lambda data, bins: data.fit.ols("y", bins, by="g").summary(),
        lambda data, bins: data.fit.anova("y", bins, by="g"),
    ):
        expected = compute_table(frame, fx.bins(pl.col("precomputed").alias("z"), [4]))
        assert_frames_close(compute_table(frame.lazy(), fx.bins(z, [4])).collect(), expected)
