"""Every key dtype groups as in pandas and polars: sorted, with the missing key last."""

from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.distributed_cases import assert_frames_close
from support.key_cases import LABELS, aggregate_with_polars, sample_keyed_frame

import fitexpr as fx
from fitexpr.backends.pandas.compat import IS_PANDAS_3
from fitexpr.runtime.threads import BLOCK_ROWS

NAN = float("nan")


@pytest.mark.parametrize("row_count", [0, 40, 9000])
@pytest.mark.parametrize("null_count", [0, 1])
@pytest.mark.parametrize("kind", LABELS)
def test_polars_keys_match_polars_and_keep_dtype(kind, null_count, row_count):
    data = sample_keyed_frame(
        row_count, k=LABELS[kind].extend_constant(None, null_count), other=pl.Series([2, 1, None])
    )
    for by in (["k"], ["other", "k"]):
        expected = aggregate_with_polars(data, by)
        assert_frame_equal(data.fit.summary("y", "p", by=by, metrics=["n", "sse"]), expected)
        lazy = data.lazy().fit.summary("y", "p", by=by, metrics=["n", "sse"])
        assert_frame_equal(lazy.collect(), expected)


@pytest.mark.parametrize("uses_arrow", [False, True])
@pytest.mark.parametrize("null_count", [0, 1])
@pytest.mark.parametrize("kind", sorted(LABELS.keys() - {"int128", "struct"}))
def test_pandas_keys_match_pandas(kind, null_count, uses_arrow):
    data = sample_keyed_frame(
        9000, k=LABELS[kind].extend_constant(None, null_count), other=pl.Series([2, 1, None])
    )
    df = data.to_pandas(
        use_pyarrow_extension_array=uses_arrow and kind not in ("enum", "categorical")
    )
    for by in (["k"], ["other", "k"]):
        expected = df.groupby(by, dropna=False, observed=True)["y"].count().astype("int64")
        pd.testing.assert_series_equal(
            df.fit.n("y", by=by),
            expected.rename("n"),
            check_index_type=df["k"].dtype != object,
            check_categorical=IS_PANDAS_3,  # pandas 2 forgets that a key with null_count is ordered
        )


FLOAT_CONTAINERS = {
    "plain": lambda k: k,
    "float32": lambda k: k.cast(pl.Float32),
    "struct": lambda k: pl.when(pl.col("y") < 2).then(pl.struct(pl.struct(k), t=pl.lit("a"))),
    "list": pl.concat_list,
    "array": lambda k: pl.concat_list(k).list.to_array(1),
}


@pytest.mark.parametrize("container", FLOAT_CONTAINERS)
def test_signed_zeros_and_nans_group_as_in_polars(container):
    data = sample_keyed_frame(200, k=pl.Series([0.0, -0.0, NAN, -NAN, None, -1.0]))
    data = data.with_columns(k=FLOAT_CONTAINERS[container](pl.col("k")))
    for rows in (data, data.reverse(), data.sort(pl.col("p"))):
        state = fx.moments(rows.iter_slices(7), "y", "p", by="k")
        for table in (rows.fit.summary("y", "p", by="k"), state.summary()):
            assert_frame_equal(table["k", "n", "sse"], aggregate_with_polars(data, ["k"]))
            assert "-0.0" not in str(table["k"].to_list())


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64"])
def test_signed_zeros_share_label_in_pandas(dtype):
    df = pd.DataFrame({"k": pd.array([-0.0, 0.0], dtype), "y": 1})
    actual = df.fit.n("y", by="k")
    assert (str(actual.index[0]), actual.item(), actual.index.dtype) == ("0.0", 2, dtype)


def test_missing_key_sorts_last_among_mixed_objects():
    df = pd.DataFrame({"k": [None, "a", 1, "a", NAN, pd.NA], "y": 1})
    assert df.fit.n("y", by="k").tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "factor",
    [
        pl.Series([1, 1, 2, 2, NAN, None], dtype=pl.Float64),
        pl.Series([{"a": a, "b": {"c": 1}} for a in (1.0, 1.0, 2.0, 2.0, NAN, None)]),
        pl.Series([*({"b": {"c": c}} for c in (1.0, 1.0, 2.0, 2.0, NAN)), None]),
        pd.Series([1, 1, 2, 2, NAN, None]),
        pd.Series([(0, a) for a in (1, 1, 2, 2, NAN)] + [None]),
        pl.Series([1, 1, 2, 2, NAN, None], dtype=pl.Float64).to_pandas(
            use_pyarrow_extension_array=True
        ),
    ],
)
def test_nan_factor_level_counts_as_missing(factor):
    library = pl if isinstance(factor, pl.Series) else pd
    data = library.DataFrame({"f": factor, "y": [1, 3, 5, 7, 100, 200]})
    table = data.fit.anova("y", "f")
    assert [table[name].item() for name in ("n", "n_missing", "ssr", "sse")] == [4, 2, 16, 4]


def test_predict_matches_large_integer_keys_exactly(backend):
    ids = 1234567890123456789 + np.array([0, 0, 1, 1])
    rows = pl.DataFrame({"k": ids, "x": [0, 1, 0, 1], "y": [0, 1, 0, 2]})
    model = backend(rows).fit.ols("y", "x", by="k")

    def predict_for_key(key):
        values = model.predict(backend(pl.DataFrame({"k": key, "x": 1})))
        values = values.collect().to_series() if backend.kind == "lazy" else values
        return values.to_numpy()

    np.testing.assert_allclose(
        predict_for_key(pl.Series([ids[2], 2**63], dtype=pl.UInt64)), [2, NAN]
    )
    np.testing.assert_allclose(predict_for_key(pl.Series([None], dtype=pl.Float64)), [NAN])
    with backend.raises(ValueError, match="the key 'k' does not match"):
        predict_for_key(ids.astype(float))


def test_all_null_keys_form_one_group(backend):
    data = sample_keyed_frame(
        5, k=pl.Series([None], dtype=pl.Int64), t=pl.Series([None], dtype=pl.String)
    )
    assert backend.to_polars(backend(data).fit.n("y", by=["k", "t"])).rows() == [(None, None, 5)]


@pytest.mark.parametrize(
    "labels",
    [
        {"a": np.arange(200_000)},
        {"a": np.arange(300) * 1000},
        {"a": np.arange(150_000) << 40},
        {"a": np.arange(-500, 500) * 86_400},
        {"a": np.append(np.arange(50_000) % 900 * 86_400, 43_201)},
        {"a": [f"store {i}" for i in range(90_000)]},
        {"a": np.arange(900), "b": np.arange(900)},
        {name: np.arange(20_000) for name in "abcde"},
    ],
    ids=[
        "dense",
        "gaps",
        "sparse",
        "steps",
        "nearly steps",
        "text",
        "two keys",
        "more combinations than Int64 holds",
    ],
)
def test_many_groups_match_polars_on_several_threads(backend, labels):
    data = sample_keyed_frame(
        300_000, **{name: pl.Series(values) for name, values in labels.items()}
    )
    actual = backend(data).fit.summary("y", "p", by=list(labels), metrics=["n", "sse"])
    assert_frame_equal(backend.to_polars(actual), aggregate_with_polars(data, list(labels)))


@pytest.mark.parametrize("storage", ["polars", "pandas", "arrow"])
def test_strings_differing_in_one_byte_are_distinct(storage):
    base_texts = ["a" * length for length in range(42)]
    texts = [
        text[:i] + character + text[i + 1 :]
        for text in base_texts
        for i in range(len(text))
        for character in "b\0"
    ]
    data = sample_keyed_frame(300_000, k=pl.Series([*base_texts, *texts, None]))
    data = pl.concat([data[3:1001], data[:0], data[1006:]], rechunk=False)
    expected = aggregate_with_polars(data, ["k"])["k", "n"]
    if storage == "polars":
        assert_frame_equal(data.fit.n("y", by="k"), expected)
    else:
        df = data.to_pandas(use_pyarrow_extension_array=storage == "arrow")
        assert (
            df[1:].fit.n("y", by="k").tolist()
            == aggregate_with_polars(data[1:], ["k"])["n"].to_list()
        )


def test_pandas_multiindex_result_supports_label_slicing():
    df = sample_keyed_frame(50, a=pl.Series(["z", "a", "m"]), b=pl.Series([2, 1])).to_pandas()
    actual = df.fit.n("y", by=["a", "b"]).loc["b":"z"]
    assert actual.index.tolist() == [("m", 1), ("m", 2), ("z", 1), ("z", 2)]


def test_presorted_keys_match_polars(backend):
    data = sample_keyed_frame(300_000, k=pl.Series([3, 5, 9, None])).sort("k")
    actual = backend(data).fit.summary("y", "p", by="k", metrics=["n", "sse"])
    assert_frame_equal(
        backend.to_polars(actual), aggregate_with_polars(data, ["k"]), check_dtypes=False
    )
    assert data.to_pandas().groupby("k").fit.n("y").sum() == data["k"].count()


@pytest.fixture
def df():
    rng = np.random.default_rng(2)
    df = pd.DataFrame(
        {
            "int": rng.integers(0, 4, 60),
            "nullable": pd.array(rng.choice([3, 1, None], 60), "Int32"),
            "text": pd.array(rng.choice(["b", "a", None], 60), "str"),
            "object": pd.Series(rng.choice([2, 1], 60), dtype=object),
            "cat": pd.Categorical(rng.choice(["x", "z", None], 60), ["z", "unused", "x"]),
            "when": pd.Timestamp("2024") + pd.to_timedelta(rng.choice([0, 1, 5, 6], 60), "D"),
            "y": rng.normal(size=60),
            "p": rng.normal(size=60),
        }
    )
    df["square"] = (df["y"] - df["p"]) ** 2
    df.index = pd.MultiIndex.from_arrays([rng.integers(0, 3, 60), range(60)], names=["lvl", "row"])
    return df


GROUPINGS = {
    **{
        name: lambda name=name: {"by": name}
        for name in ("int", "nullable", "text", "object", "cat")
    },
    "several": lambda: {"by": ["text", "cat", "nullable"]},
    "level": lambda: {"level": "lvl"},
    "level and column": lambda: {"by": ["lvl", "text"]},
    "array": lambda: {"by": np.arange(60) % 4},
    "function": lambda: {"by": lambda label: label[1] % 3},
    "frequency": lambda: {"by": pd.Grouper(key="when", freq="D")},
    "frequency and column": lambda: {"by": [pd.Grouper(key="when", freq="2D"), "cat"]},
}


# A half-fraction design: any three of the settings occur in all their combinations.
@pytest.mark.parametrize(
    ("sort", "dropna", "observed", "as_index"),
    [flags for flags in product([True, False], repeat=4) if sum(flags) % 2 == 0],
)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_pandas_groupby_settings_are_respected(df, grouping, sort, dropna, observed, as_index):
    settings = {"sort": sort, "dropna": dropna, "observed": observed, "as_index": as_index}
    grouped = df.groupby(**GROUPINGS[grouping](), **settings)
    # With `as_index=False` pandas 2 leaves out some keys, and it sums some empty groups to 0.
    indexed = df.groupby(**GROUPINGS[grouping](), **settings | {"as_index": True})["square"]
    expected = indexed.sum().where(indexed.count().to_numpy() > 0).to_frame("sse")
    expected = expected if as_index else expected.reset_index()
    pd.testing.assert_frame_equal(grouped.fit.summary("y", "p", metrics="sse"), expected)
    pd.testing.assert_frame_equal(pd.DataFrame(grouped.fit.sse("y", "p")), expected)
    combined = grouped.fit.agg(sse=fx.sse("y", "p"), pandas_sse=("square", "sum"))
    pd.testing.assert_frame_equal(combined.drop(columns="pandas_sse"), expected)
    np.testing.assert_allclose(combined["pandas_sse"], combined["sse"].fillna(0))


def test_unused_category_has_zero_count_and_undefined_sse(df):
    grouped = df.groupby("cat", observed=False)
    for result in (
        grouped.fit.summary("y", "p"),
        grouped.fit.agg(n=fx.n("y"), sse=fx.sse("y", "p")),
    ):
        assert result.loc["unused", "n"] == 0
        assert np.isnan(result.loc["unused", "sse"])


def test_weights_of_rows_with_dropped_key_are_not_validated(df):
    df["w"] = np.where(df["text"].isna(), -1, 1)
    assert df.groupby("text").fit.n("y", weights="w").sum() == df["text"].count()


def test_by_accepts_index_level_and_array(df):
    expected = df.groupby("lvl").size().tolist()
    assert df.fit.n("y", by="lvl").tolist() == expected
    assert df.fit.n("y", by=df.index.get_level_values("lvl").to_numpy()).tolist() == expected


@pytest.mark.parametrize("nest", [lambda k: k, pl.struct, pl.concat_list])
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
@pytest.mark.parametrize("values", [[np.nan], [0.0, np.nan, np.nan], [None, 1.0, np.inf, np.nan]])
def test_key_with_sorted_flag_keeps_nan_group(values, dtype, nest):
    rows = pl.DataFrame({"k": pl.Series(values, dtype=dtype), "y": 1, "p": 2})
    rows = rows.with_columns(nest(pl.col("k"))).sort("k")
    expected = rows.group_by("k").len().sort("k", nulls_last=True)["len"].to_list()
    assert rows.fit.summary("y", "p", by="k", metrics="n")["n"].to_list() == expected


def sample_strings(rng, count):
    return ["".join(rng.choice(list("ab\0é"), rng.integers(0, 30))) for _ in range(count)]


LABEL_SAMPLERS = {
    "text": lambda rng, count: pl.Series(sample_strings(rng, count)),
    "categorical": lambda rng, count: pl.Series(sample_strings(rng, count), dtype=pl.Categorical),
    "dense": lambda rng, count: pl.Series(np.arange(count) - 7),
    "int8": lambda rng, count: pl.Series(rng.integers(-128, 128, count, np.int8)),
    "gaps": lambda rng, count: pl.Series(rng.integers(0, 40 * count, count, np.uint32)),
    "steps": lambda rng, count: pl.Series(rng.integers(-count, count, count) * 86_400),
    "sparse": lambda rng, count: pl.Series(rng.integers(-(2**63), 2**63, count)),
    "unsigned": lambda rng, count: pl.Series(rng.integers(0, 2**64, count, np.uint64)),
}


def sample_chunked_frame(labels, row_count, rng):
    """Return a frame whose chunks start at random buffer offsets. Some are empty or all null."""
    data = sample_keyed_frame(row_count, k=labels.extend_constant(None, rng.integers(2)))
    null_rows = data.head(9).with_columns(pl.when(False).then("k"))
    starts = rng.integers(0, row_count, 3)
    first_chunk, *chunks = [data.slice(start, rng.integers(row_count)) for start in starts]
    null_chunk = null_rows[: rng.integers(2) * 9]
    return pl.concat([first_chunk, data[:0], null_chunk, *chunks], rechunk=False)


def assert_groups_match_polars_and_pandas(data):
    def list_labels(index):
        return [None if pd.isna(label) else label for label in index.to_list()]

    summary = data.fit.summary("y", "p", by="k", metrics=["n", "sse"])
    assert_frames_close(summary, aggregate_with_polars(data, ["k"]))
    for uses_arrow in {False, data["k"].dtype != pl.Categorical}:
        df = data.to_pandas(use_pyarrow_extension_array=uses_arrow)[3:]
        expected = df.groupby("k", dropna=False, observed=True).size()
        actual = df.fit.n("y", by="k")
        assert actual.to_list() == expected.to_list()
        assert list_labels(actual.index) == list_labels(expected.index)


@pytest.fixture
def disable_python_encoder(monkeypatch):
    monkeypatch.setattr("fitexpr.backends.polars.keys.MAX_PYTHON_ENCODER_ROWS", 0)


@pytest.mark.usefixtures("disable_python_encoder")
@pytest.mark.parametrize("kind", LABEL_SAMPLERS)
def test_chunked_keys_match_polars_and_pandas(kind):
    rng = np.random.default_rng(0)
    small_shapes = [(40, 1), (70, 9), (3000, 1500)] * 2
    for row_count, label_count in [*small_shapes, (BLOCK_ROWS, 3000), (3 * BLOCK_ROWS, 9000)]:
        labels = LABEL_SAMPLERS[kind](rng, label_count)
        assert_groups_match_polars_and_pandas(sample_chunked_frame(labels, row_count, rng))


@pytest.mark.usefixtures("disable_python_encoder")
def test_unknown_arrow_layout_falls_back_to_library_encoder(monkeypatch):
    monkeypatch.setattr("fitexpr.backends.arrow.LAYOUTS", {})
    rng = np.random.default_rng(0)
    labels = LABEL_SAMPLERS["text"](rng, 9)
    assert_groups_match_polars_and_pandas(sample_chunked_frame(labels, 70, rng))
