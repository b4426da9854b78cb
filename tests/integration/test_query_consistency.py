"""Results do not depend on the backend, or on the query steps later applied to a lazy result.

To cover a new operation or step, add a line to `OPERATIONS` or `STEPS`.
"""

import pickle
import random

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import force_batches

import fitexpr as fx

Y, X = pl.col("y"), pl.col("x")
TWO_GROUPS = pl.DataFrame({"g": list("aaabbb"), "y": [1, 2, 3, 10, 20, 30]})


def generate_frame(row_count=180):
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(2, row_count))
    case = np.arange(row_count) // 2
    return pl.DataFrame(
        {
            "g": rng.choice(["a", "b", None], row_count // 2).repeat(2).tolist(),
            "f": rng.choice([0.0, -0.0, 1.5, np.nan], row_count // 2).repeat(2),
            "k": rng.integers(0, 3, row_count),
            "x": x,
            "y": y,
            "p": np.where(rng.random(row_count) < 0.1, np.nan, y + rng.normal(size=row_count)),
            "w": rng.random(row_count),
            "who": ["old", "new"] * (row_count // 2),
            "case": case,
        }
    )


DATA = generate_frame()
IS_HIGH_CASE = (pl.col("case") > pl.col("case").median()).alias("high")
KEYS = [["g"], ["f"], ["g", IS_HIGH_CASE], [(pl.col("case") % 2).alias("odd"), "f"]]

OPERATIONS = {
    "summary": lambda df, by: df.fit.summary("y", "p", by=by, weights="w"),
    "group mean": lambda df, by: df.fit.sse("y", Y.mean(), by=by),
    "lag": lambda df, by: df.fit.mae("y", Y.shift(), by=by, weights=pl.col("w").cum_sum()),
    "selector": lambda df, by: df.fit.mae(X * 1.0, pl.sum_horizontal(pl.col(pl.Float64)), by=by),
    "key and input": lambda df, by: df.fit.mae("y", by[-1], by=by),
    "median": lambda df, by: df.fit.median_ae("y", Y.shift(), by=by),
    "agg": lambda df, by: df.fit.agg(fx.r2("y", "p"), fx.mae("y", Y.shift()), X.max(), by=by),
    "slices": lambda df, by: df.fit.summary(
        "y", [Y.shift(), "p"], by=by, slices=["k", X.mean() < X]
    ),
    "bins": lambda df, by: df.fit.mae("y", Y.shift(), by=[*by, fx.bins(X.abs(), 3)]),
    "across": lambda df, by: df.fit.summary(
        "y", Y.mean(), by=by, across="k", across_weights=X.abs().sum()
    ),
    "naive": lambda df, by: df.fit.naive_scale(Y.cum_sum(), by=by, on="x"),
    "quantiles": lambda df, by: df.fit.quantiles("y", {0.2: Y.shift(), 0.8: "p"}, by=by),
    "models": lambda df, by: df.fit.r2("y", ["p", "x"], by=by),
    "long": lambda df, by: df.fit.mae("y", Y.shift(), by=by, model="who", rows="each"),
    "cases": lambda df, by: df.fit.r2("y", "p", by=by, model="who", on="case"),
    "totals": lambda df, by: df.fit.summary("y", Y.mean(), by=by, totals="rollup"),
    "intervals": lambda df, by: df.fit.summary("y", X - X.mean(), by=by, metrics="mae", ci=0.9),
    "rolling": lambda df, by: df.fit.rolling("y", Y.shift(), window=4, by=by),
    "expanding": lambda df, by: df.fit.expanding("y", "p", on=-pl.col("case"), by=by),
    "ols": lambda df, by: df.fit.ols("y", [X.shift(), "p"], by=by).coefficients(),
    "robust": lambda df, by: df.fit.ols("y", X - X.mean(), by=by).coefficients(errors="HC1"),
    "residuals": lambda df, by: df.fit.ols("y", X.rank(), by=by).residuals(),
    "formula": lambda df, by: df.fit.ols("y ~ poly(x, 2) + C(k)", by=by).anova(type=2),
    "absorbed": lambda df, by: df.fit.ols(
        "y", X.shift(), absorb=["k", X.mean() < X], by=by
    ).coefficients(errors="cluster", cluster=pl.col("case") // 4),
    "slopes": lambda df, by: df.fit.ols("y", X.shift(), by=by).equal_slopes(),
    "diagnostics": lambda df, by: df.fit.ols("y", X.rank(), by=by, weights="w").diagnostics(),
    "rolling ols": lambda df, by: df.fit.rolling_ols("y", X.shift(), window=9, on="case", by=by),
    "factors": lambda df, by: df.fit.anova("y", ["k", X.median() < X], by=by),
    "anova": lambda df, by: df.fit.anova("y", X.median() < X, by=by),
    "compare": lambda df, by: df.fit.compare("y", "p", baseline=Y.mean(), by=by),
    "compare rows": lambda df, by: df.fit.compare(
        "y", "p", baseline=X, by=by, metrics=["mae", "corr"], slices="k", min_predicted=0.5
    ),
    "shrink": lambda df, by: df.fit.summary("y", "p", by=[*by, "k"], shrink=True),
    "search": lambda df, by: df.fit.worst_segments("y", Y * (X < 0), features=["x", "g"]),
}


def get_first_column(table):
    return pl.col(table.collect_schema().names()[0])


def get_last_column(table):
    return pl.col(table.collect_schema().names()[-1])


def copy_through_pickle(table):
    return pickle.loads(pickle.dumps(table))


STEPS = [
    lambda t: t.filter(get_first_column(t).cast(pl.String).is_in(["b", "0.0", "1", "4"])),
    lambda t: t.filter(~get_first_column(t).cast(pl.String).str.starts_with("-")),
    lambda t: t.filter(get_first_column(t).is_null()),
    lambda t: t.filter(get_first_column(t).is_not_null() & get_last_column(t).is_not_null()),
    lambda t: t.filter(get_first_column(t) == get_first_column(t).last()),
    lambda t: t.filter(pl.int_range(pl.len()) % 2 == 0),
    lambda t: t.filter(False),
    lambda t: t.select(get_last_column(t)),
    lambda t: t.select(t.collect_schema().names()[::-1]),
    lambda t: t.select(pl.len()),
    lambda t: t.head(2),
    lambda t: t.slice(1, 2),
    lambda t: t.tail(2),
    lambda t: t.sort(get_first_column(t), descending=True, maintain_order=True).head(2),
    lambda t: pl.concat([t, t]),
    copy_through_pickle,
]
KEY_FILTERS = STEPS[:2]


@pytest.mark.parametrize("name", OPERATIONS)
def test_steps_give_equal_results_on_lazy_and_eager_tables(name, monkeypatch):
    force_batches(monkeypatch, 100)
    generator = random.Random(name)
    key_sets = [["g", IS_HIGH_CASE]] if name == "key and input" else generator.sample(KEYS, 2)
    for by in key_sets:
        query, table = OPERATIONS[name](DATA.lazy(), by), OPERATIONS[name](DATA, by)
        chains = [*([step] for step in KEY_FILTERS), generator.choices(STEPS, k=3)]
        if by is key_sets[0]:
            chains.append([copy_through_pickle])
        for chain in chains:
            lazy, eager = query, pl.DataFrame(table)
            for step in chain:
                lazy, eager = step(lazy), step(eager)
            assert_frame_equal(lazy.collect(), eager, rel_tol=1e-10, abs_tol=1e-12)


@pytest.fixture(params=[pl.DataFrame.clone, pl.DataFrame.lazy], ids=["eager", "lazy"])
def convert_frame(request):
    return request.param


def collect_column(result, name):
    return result.lazy().collect()[name].to_list()


def test_input_expression_is_evaluated_within_each_group(convert_frame):
    fit = convert_frame(TWO_GROUPS).fit
    assert collect_column(fit.sse("y", Y.mean(), by="g"), "sse") == [2, 200]
    assert collect_column(fit.sse("y", Y.mean(), by="g").filter(g="b"), "sse") == [200]
    assert collect_column(fit.mae("y", Y.shift(), by="g"), "mae") == [1, 10]
    assert collect_column(fit.mae("y", Y.shift().over("g"), by="g"), "mae") == [1, 10]
    assert collect_column(fit.ols("y", Y.shift().alias("lag"), by="g").summary(), "n") == [2, 2]
    assert collect_column(fit.rolling("y", Y.shift(), window=1, by="g"), "n") == [0, 1, 1, 0, 1, 1]
    assert collect_column(fit.mae("y", Y.shift(), model="g", rows="each"), "mae") == [1, 10]
    assert fit.moments("y", Y.mean(), by="g").summary(by=[])["sse"].item() == 202
    assert "1.00" in fit.plot.segments("y", Y.shift(), by="g", metric="mae").to_json()
    assert "10.0," in fit.plot.segments("y", Y.shift(), by="g", metric="mae").to_json()


def test_key_expression_is_evaluated_on_whole_frame(convert_frame):
    actual = (
        convert_frame(TWO_GROUPS).fit.n("y", by=["g", (Y.median() < Y).alias("high")]).filter(g="b")
    )
    assert actual.lazy().collect().rows() == [("b", True, 3)]


def test_frame_method_matches_agg_for_expression_inputs():
    pred, weights = Y.shift() + X.mean(), pl.col("w").rank()
    in_agg = DATA.group_by("k").agg(fx.r2("y", pred, weights=weights)).sort("k")
    assert_frame_equal(DATA.fit.r2("y", pred, weights=weights, by="k"), in_agg, rel_tol=1e-12)


@pytest.mark.parametrize("name", ["", "^g$", "*", "n", "model"])
def test_key_may_have_any_name(convert_frame, name):
    data = convert_frame(
        pl.DataFrame({name: TWO_GROUPS["g"], "y": TWO_GROUPS["y"], "p": TWO_GROUPS["y"] + 1})
    )
    table = data.fit.summary("y", ["p", Y.mean()], by=name, metrics=["n", "sse"]).lazy()
    output_names = [
        f"{output}_fit" if output == name else output for output in ("model", "n", "sse")
    ]
    assert table.collect().columns == [name, *output_names]
    assert table.collect().rows() == [
        ("a", "p", 3, 3),
        ("a", "y", 3, 2),
        ("b", "p", 3, 3),
        ("b", "y", 3, 200),
    ]
    only_b = table.filter(pl.selectors.by_name(name) == "b").select(
        pl.selectors.by_name(name, "sse")
    )
    assert only_b.collect().rows() == [("b", 3), ("b", 200)]


@pytest.mark.parametrize("name", ["t", "term"])
def test_output_column_is_renamed_on_clash_with_key(backend, name):
    data = backend(TWO_GROUPS.rename({"g": name}).with_columns(x=Y * Y))
    columns = backend.to_polars(data.fit.ols("y", "x", by=name).coefficients()).columns
    assert (columns[0], f"{name}_fit" in columns) == (name, True)


def test_array_keys_get_default_names():
    actual = TWO_GROUPS.fit.n("y", by=[np.arange(6) // 3, np.zeros(6, int)])
    assert (actual.columns, actual["n"].to_list()) == (["column_0", "column_1", "n"], [3, 3])
