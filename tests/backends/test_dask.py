"""The Dask backend, against pandas."""

import gc
import os
import pickle
import signal
from datetime import date
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.utils import clear_known_categories, make_meta
from distributed import Client, LocalCluster
from support.distributed_cases import (
    COMPARISONS,
    QUANTILES,
    SUMMARIES,
    generate_edge_case_frame,
    generate_predictions,
    split_row_ranges,
)

import fitexpr as fx
import fitexpr.dask
from fitexpr import Model

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:Running on a single-machine"
)

DF = generate_edge_case_frame().to_pandas()


@pytest.fixture(scope="class")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",  # None still binds port 8787, which may be in use
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client
    gc.collect()  # while its warnings are still ignored


@pytest.fixture
def ddf():
    """Return 20 partitions, of which 5 are empty."""
    partitions = [DF[start : start + 200] for start in range(0, 4000, 200)]
    return dd.from_delayed([dask.delayed(partition) for partition in partitions], meta=DF[:0])


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    """Compute in this process, which is much faster for small graphs."""
    with dask.config.set({"scheduler": "sync", "dataframe.shuffle.method": "tasks"}):
        yield


def make_unverified_frame(partitions, meta):
    """Return a Dask frame whose `partitions` keep their dtypes, whatever `meta` declares."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(list(map(dask.delayed, partitions)), meta=meta, verify_meta=False)


def assert_computes_to(lazy, expected, *, sort=False):
    actual, meta = lazy.compute(), make_meta(lazy)
    assert meta.index.names == actual.index.names
    assert pd.DataFrame(meta).dtypes.equals(pd.DataFrame(actual).dtypes)
    actual, expected = (
        pd.DataFrame(table.sort_index() if sort else table).reset_index()
        for table in (actual, expected)
    )
    expected = expected.astype(actual.dtypes[actual.dtypes == "string"])  # Dask converts strings
    pd.testing.assert_frame_equal(
        actual, expected, rtol=1e-11, atol=1e-12, check_dtype=False, check_categorical=False
    )


@pytest.mark.parametrize("options", SUMMARIES)
def test_summary_matches_pandas(ddf, options):
    assert_computes_to(ddf.fit.summary("y", **options), DF.fit.summary("y", **options))


@pytest.mark.parametrize("options", COMPARISONS)
def test_compare_matches_pandas(ddf, options):
    assert_computes_to(ddf.fit.compare("y", **options), DF.fit.compare("y", **options))


def test_gate_matches_pandas_and_non_mergeable_comparison_raises(ddf):
    actual, expected = (data.fit.gate("y", **COMPARISONS[1]) for data in (ddf, DF))
    assert repr(actual) == repr(expected)
    pd.testing.assert_frame_equal(actual.table.compute(), expected.table)
    for options in ({"metric": "corr"}, {"cluster": "k"}):
        with pytest.raises(ValueError, match="needs the rows"):
            ddf.fit.compare("y", "p", baseline="x", **options)


def test_quantiles_match_pandas_and_non_mergeable_arguments_raise(ddf):
    assert_computes_to(ddf.fit.quantiles("y", **QUANTILES), DF.fit.quantiles("y", **QUANTILES))
    with pytest.raises(TypeError, match="bins the edges"):
        ddf.fit.r2("y", "p", by=fx.bins("x", 3))
    with pytest.raises(ValueError, match="pivot it"):
        ddf.fit.quantiles("y", "p", level="w", on="k")


def test_single_metric_moments_ols_and_anova_match_pandas(ddf):
    assert ddf.fit.r2("y", "p").compute() == pytest.approx(DF.fit.r2("y", "p"), rel=1e-12)
    assert np.isnan(ddf[ddf["k"] < 0].fit.r2("y", "p").compute())
    assert_computes_to(ddf.fit.mae("y", "p", by="g"), DF.fit.mae("y", "p", by="g"))
    state = ddf.fit.moments("y", "p", by="g").compute()
    pd.testing.assert_frame_equal(state.summary(by=[]), DF.fit.summary("y", "p"), rtol=1e-12)
    lazy, eager = (data.fit.ols("y", ["x", "k"], by="g", weights="w") for data in (ddf, DF))
    assert_computes_to(lazy.coefficients(), eager.coefficients())
    assert_computes_to(ddf.fit.anova("y", "k", by="g"), DF.fit.anova("y", "k", by="g"))
    np.testing.assert_allclose(lazy.predict(DF), eager.predict(), rtol=1e-14)


def test_formula_model_tables_match_pandas(ddf, tmp_path):
    formula = "y ~ center(x) + C(k)"
    lazy, eager = (data.fit.ols(formula, by="g", weights="w") for data in (ddf, DF))
    for get_table in (
        lambda model: model.anova(type=3),
        Model.vif,
        Model.covariance,
        Model.equal_slopes,
    ):
        assert_computes_to(get_table(lazy), get_table(eager))
    reduced_models = [data.fit.ols("y ~ C(k)", by="g", weights="w") for data in (ddf, DF)]
    assert_computes_to(
        lazy.anova(against=reduced_models[0]), eager.anova(against=reduced_models[1])
    )
    assert_computes_to(ddf.fit.anova("y", ["k", "g"]), DF.fit.anova("y", ["k", "g"]))
    assert_computes_to(ddf.fit.ols("y ~ g").coefficients(), DF.fit.ols("y ~ g").coefficients())
    lazy.write_parquet(tmp_path / "model")
    np.testing.assert_allclose(
        fx.read_model(tmp_path / "model").predict(DF), eager.predict(), 1e-14
    )


@pytest.mark.parametrize("split_out", [1, 3])
def test_partitions_with_different_categories_merge(ddf, split_out):
    ddf = ddf.astype({"g": "category", "k": "category"})
    actual = ddf.fit.summary("y", ["late", "p"], by=["k", "g"], split_out=split_out)
    assert actual.npartitions == split_out
    expected = (
        DF.fit.summary("y", ["late", "p"], by=["k", "g"])
        .reset_index()
        .set_index(["k", "g", "model"])
    )
    table = (
        actual.compute().reset_index().astype({"k": int, "g": "str"}).set_index(["k", "g", "model"])
    )
    pd.testing.assert_frame_equal(
        table.sort_index(), expected.sort_index(), rtol=1e-11, check_index_type=False
    )


def test_planning_and_validation_compute_nothing():
    uncomputable = dd.from_map(lambda _: pytest.fail("computed"), [0], meta=DF[:0])
    uncomputable.fit.summary("y", "p", by="g")
    uncomputable.fit.moments("y", "p")
    uncomputable.fit.ols("y", "x").summary()
    with pytest.raises(ValueError, match="median_ae cannot merge"):
        uncomputable.fit.median_ae("y", "p")
    model = uncomputable.fit.ols("y", "x")
    for call in (
        lambda: model.coefficients(errors="HC1"),
        lambda: model.summary(loo=True),
        lambda: uncomputable.fit.ols("y ~ g | k"),
        model.diagnostics,
    ):
        with pytest.raises(ValueError, match=r"needs the rows.*, so Dask cannot run"):
            call()
    with pytest.raises(ValueError, match="needs the rows in memory"):
        uncomputable.fit.summary("y", "p", ci=0.9)
    with pytest.raises(TypeError, match="'g' must hold numbers"):
        uncomputable.fit.r2("y", "g")


def test_negative_weight_raises_on_compute(ddf):
    with pytest.raises(ValueError, match=r"weights.*must be finite"):
        ddf.assign(w=-1).fit.r2("y", "p", weights="w").compute()


def test_split_out_raises_where_it_has_no_effect(ddf):
    for call in (
        lambda: ddf.fit.r2("y", "p", split_out=2),
        lambda: ddf.fit.summary("y", "p", by="g", totals=True, split_out=2),
        lambda: ddf.fit.ols("y", "x", split_out=2),
        lambda: ddf.fit.anova("y", "k", split_out=2),
    ):
        with pytest.raises(ValueError, match=r"split_out.* needs by= and no totals="):
            call()
    with pytest.raises(TypeError, match=r"unknown option.*'split_out'"):
        ddf.fit.moments("y", "p", by="g", split_out=2)


def test_model_is_isolated_from_frame_mutation(ddf):
    model = ddf.fit.ols("y", "x")
    ddf["y"] = 0.0
    assert_computes_to(model.summary(), DF.fit.ols("y", "x").summary())


def make_frame_with_many_keys(row_count=400):
    rng = np.random.default_rng(3)
    k = pd.Series(rng.integers(30, size=row_count))
    keys = {"int": k, "float": k / 2, "text": "s" + k.astype(str), "flag": k % 2 == 0}
    keys |= {"nullable": k.astype("Int8"), "time": pd.to_datetime(k, unit="D", utc=True)}
    keys |= {"category": keys["text"].astype("category"), "coded": k.astype("category")}
    return pd.DataFrame(keys | generate_predictions(rng, row_count))


def assert_partitions_align_with_dask(ddf, by, split_out):
    """Assert that partition-wise division pairs each group with Dask's result for it."""
    counts = ddf.groupby(by, observed=True)["y"].count(split_out=split_out)
    ratio = (ddf.fit.sse("y", "p", by=by, split_out=split_out) / counts).compute()
    rows = ddf.assign(squares=(ddf["y"] - ddf["p"]) ** 2).compute()
    expected = rows.groupby(by, observed=True)["squares"].mean()
    assert len(ratio) == len(expected)
    assert ratio.to_dict() == pytest.approx(expected.to_dict(), rel=1e-12)


class TestUndocumentedDaskPartitioning:
    """If one of these fails on a new Dask, update `HashPartitioner`."""

    @pytest.mark.parametrize(
        "by", [*make_frame_with_many_keys().columns[:-3], ["text", "flag"]], ids=str
    )
    def test_keys_hash_as_in_pandas_with_numbers_as_floats(self, by):
        assert_partitions_align_with_dask(
            dd.from_pandas(make_frame_with_many_keys(), npartitions=4), by, 3
        )

    @pytest.mark.parametrize("split_out", [2, 3])
    def test_one_bucket_per_eight_input_partitions(self, split_out):
        assert_partitions_align_with_dask(
            dd.from_pandas(make_frame_with_many_keys(), npartitions=42), "int", split_out
        )

    @pytest.mark.parametrize("by", ["int", ["flag", "int"]], ids=str)
    def test_shuffle_keys_determine_partitions(self, by):
        assert_partitions_align_with_dask(
            dd.from_pandas(make_frame_with_many_keys(), npartitions=5).shuffle("int"), by, 2
        )


def test_model_keeps_partitioning_after_predict():
    rows = make_frame_with_many_keys()
    model = dd.from_pandas(rows, npartitions=4).fit.ols("y", "p", by="text", split_out=3)
    before = model.coefficients()
    model.predict(rows)
    for actual_partition, expected in zip(
        model.coefficients().partitions, before.partitions, strict=True
    ):
        assert_computes_to(actual_partition, expected.compute())


DOWNSTREAM_STEPS = {
    "filter": lambda table: table[table["n"] > 13],
    "filter on the key": lambda table: table.reset_index().query("int < 9").set_index("int"),
    "selection": lambda table: table[["r2", "n"]],
    "label": lambda table: table.loc[7:7] if isinstance(table, pd.DataFrame) else table.loc[7],
    "largest": lambda table: table.nlargest(3, "sse"),
    "join": lambda table: table.join(pd.DataFrame({"size": range(20)}), how="inner"),
    "self-join": lambda table: table[["n"]].join(table[table["n"] > 13][["sse"]]),
    "regrouping": lambda table: table.groupby("n")[["sse"]].sum(),
    "pickling": lambda table: pickle.loads(pickle.dumps(table)),
}


@pytest.mark.parametrize("split_out", [1, 3])
@pytest.mark.parametrize("step", DOWNSTREAM_STEPS)
def test_downstream_step_commutes_with_compute(step, split_out):
    ddf = dd.from_pandas(make_frame_with_many_keys(), npartitions=3)
    table, step = ddf.fit.summary("y", "p", by="int", split_out=split_out), DOWNSTREAM_STEPS[step]
    expected = step(table.compute().sort_index())
    pd.testing.assert_frame_equal(step(table).compute().sort_index(), expected.sort_index())
    assert len(table) == 30
    pd.testing.assert_frame_equal(table.head(25, npartitions=-1), table.compute().head(25))


LARGE_ID = 1234567890123456789
# Each family lists the dtypes that one key might have in different partitions.
KEY_FAMILIES = {
    "ids": [
        ([LARGE_ID, LARGE_ID + 1, 2], "int64"),
        ([2, None], "float64"),
        ([LARGE_ID, None], "Int64"),
    ],
    "unsigned": [([2**63 + 1, 2**63 + 2, 1], "uint64"), ([1, -1], "int8"), ([None], "float64")],
    "floats": [([0.0, 0.5, None], "float64"), ([-0.0, 0.5], "float32"), ([0, 1], "int64")],
    "flags": [([True, False], "bool"), ([True, None], "boolean"), ([False, None], object)],
    "text": [(["a", "b"], "string"), (["a", None], object), (["b", "c"], "category")],
    "categories": [([1, 2], "category"), ([2.0, 3.5], "category"), ([3, 1, None], "category")],
    "times": [(["2027", None], "datetime64[s]"), (["2027", "2028"], "datetime64[ns]")],
    "dates": [([date(2027, 1, 1), date(2027, 1, 2), None], object), ([None], object)],
    "decimals": [([Decimal("1.0"), Decimal(2)], object), ([Decimal("1.00")], object)],
    "incompatible": [(["1", "2"], "string"), ([1, 2], "int64")],
}


def to_python_values(labels):
    """Return `labels` as Python objects, which compare exactly."""
    return [None if pd.isna(label) else label for label in labels.astype(object)]


@pytest.mark.parametrize("split_out", [1, 3])
@pytest.mark.parametrize("family", KEY_FAMILIES)
def test_mixed_key_dtypes_match_pandas_or_raise(family, split_out):
    variants = [pd.Series(values, dtype=dtype) for values, dtype in KEY_FAMILIES[family]]
    is_unhashable = family == "decimals" and split_out > 1
    compared_count = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = pd.DataFrame(generate_predictions(rng, 40))
        row_ranges = split_row_ranges(len(rows), rng, 4)
        partition_variants = [
            variants[i] for i in rng.integers(len(variants) if seed else 1, size=len(row_ranges))
        ]
        partitions = [
            rows[a:b].assign(k=variant.array.take(rng.integers(len(variant), size=b - a)))
            for (a, b), variant in zip(row_ranges, partition_variants, strict=True)
        ]
        partitions = [
            partition.astype({"k": variant.dtype})
            for partition, variant in zip(partitions, partition_variants, strict=True)
        ]
        ddf = make_unverified_frame(partitions, clear_known_categories(partitions[0][:0]))
        lazy = ddf.fit.summary(
            "y", ["p", "late"], by="k", metrics=["n", "sse"], split_out=split_out
        )
        try:
            actual = lazy.compute()
        except ValueError as error:
            can_reject = is_unhashable or any(
                variant is not partition_variants[0] for variant in partition_variants
            )
            if not (can_reject and "the key 'k'" in str(error)):
                raise
            continue
        codes = {}
        rows["k"] = [
            codes.setdefault(k, len(codes))
            for partition in partitions
            for k in to_python_values(partition["k"])
        ]
        expected = rows.fit.summary("y", ["p", "late"], by="k", metrics=["n", "sse"])
        actual_codes = [codes[k] for k in to_python_values(actual.index.get_level_values("k"))]
        np.testing.assert_allclose(
            actual.iloc[np.argsort(actual_codes, kind="stable")], expected, 1e-12
        )
        compared_count += 1
    assert (compared_count == 0) if is_unhashable else (compared_count >= 2)


def test_split_out_distinguishes_large_ids_beside_missing_keys():
    partitions = [
        pd.DataFrame({"k": k, "y": [1, 2], "p": 0}) for k in ([LARGE_ID, LARGE_ID + 1], [5, None])
    ]
    for split_out in (2, 3, 7):
        actual = make_unverified_frame(partitions, partitions[0][:0]).fit.sse(
            "y", "p", by="k", split_out=split_out
        )
        actual = actual.compute()
        assert to_python_values(actual.sort_index().index) == [5, LARGE_ID, LARGE_ID + 1, None]
        assert actual.sort_index().to_list() == [1, 1, 4, 4]


class TestDistributedScheduler:
    """Tasks and states are pickled between two worker processes on the loopback interface."""

    @pytest.fixture(autouse=True)
    def use_cluster(self, synchronous_scheduler, client):
        # A restarting worker receives the pickled configuration, so it cannot hold `client`.
        with dask.config.set(scheduler="dask.distributed"):
            yield

    def test_each_operation_can_be_pickled(self):
        ddf = make_unverified_frame([DF[:1000], DF[1000:]], DF[:0])
        for compute_table in (
            lambda data: data.fit.summary("y", **SUMMARIES[5]),
            lambda data: data.fit.summary("y", **SUMMARIES[7]),
            lambda data: data.fit.compare("y", **COMPARISONS[2]),
            lambda data: data.fit.quantiles("y", **QUANTILES),
            lambda data: data.fit.ols("y ~ center(x) + C(k)", by="g", weights="w").anova(type=3),
        ):
            assert_computes_to(compute_table(ddf), compute_table(DF))
        partitioned = ddf.fit.mae("y", "p", by="k", split_out=2)
        assert_computes_to(partitioned, DF.fit.mae("y", "p", by="k"), sort=True)
        state = ddf.fit.moments("y", "p", by="g").compute()
        pd.testing.assert_frame_equal(state.summary(by=[]), DF.fit.summary("y", "p"), rtol=1e-12)

    def test_result_survives_killed_worker(self, tmp_path, client):
        rows = dask.delayed(DF)

        def load_partition(start, rows):
            if start == 2000 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return rows[start : start + 200]

        partitions = [dask.delayed(load_partition)(start, rows) for start in range(0, 3000, 200)]
        ddf = dd.from_delayed(partitions, meta=DF[:0])
        assert_computes_to(ddf.fit.summary("y", "p", by="g"), DF.fit.summary("y", "p", by="g"))
        assert (tmp_path / "killed").exists()
        client.wait_for_workers(2, timeout=120)  # the killed worker has restarted
