"""Arguments for several columns accept any list-like of names, or a selector."""

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

rng = np.random.default_rng(0)
DATA = pl.DataFrame({"k1": rng.choice(["a", "b"], 80), "k2": rng.choice(["c", "d"], 80)}).hstack(
    pl.DataFrame(rng.normal(size=(80, 3)), schema=["y", "m1", "m2"])
)
NAME_LISTS = ["k1", "k2"], ["m1", "m2"]
FORMS = {
    "tuple": tuple,
    "Index": pd.Index,
    "array": np.array,
    "polars Series": pl.Series,
    "generator": iter,
    "dict keys": lambda names: dict.fromkeys(names).keys(),
    "selector": lambda names: cs.starts_with(names[0][0]),
    "pattern": lambda names: pl.col(f"^{names[0][0]}.$"),
    "selector in a list": lambda names: [names[0], cs.by_name(names[1]) & cs.all()],
}
CALLS = {
    "summary": lambda fit, keys, models: fit.summary("y", models, by=keys),
    "metric": lambda fit, keys, models: fit.mae("y", models, by=keys),
    "ols": lambda fit, keys, models: fit.ols("y", models, by=keys).coefficients(),
    "anova": lambda fit, keys, _: fit.anova("y", "k2", by=keys),
    "rolling": lambda fit, keys, _: fit.rolling("y", "m1", window=3, by=keys),
    "compare": lambda fit, keys, _: fit.compare("y", "m1", baseline="m2", by=keys),
    "search": lambda fit, keys, _: fit.worst_segments("y", "m1", features=keys, min_rows=5),
}


@pytest.mark.parametrize("form", FORMS)
def test_list_likes_and_selectors_match_list(backend, form):
    fit = backend(DATA).fit
    for call in CALLS.values():
        actual, expected = call(fit, *map(FORMS[form], NAME_LISTS)), call(fit, *NAME_LISTS)
        assert_frame_equal(backend.to_polars(actual), backend.to_polars(expected))
    keys, models = map(FORMS[form], NAME_LISTS)
    assert len(fit.moments("y", models, by=keys)) == 8


def test_chart_of_list_likes_and_selectors_matches_list(backend):
    def render_chart(keys, models):
        return backend(DATA).fit.plot.squares("y", models, by=keys).to_json(validate=False)

    expected = render_chart(*NAME_LISTS)
    for convert in FORMS.values():
        assert render_chart(*map(convert, NAME_LISTS)) == expected


def test_arrays_of_values_and_tuple_labels_are_not_expanded():
    df = pd.DataFrame([[1, 2, 0], [2, 2, 0], [4, 1, 1]])
    assert df.fit.sse(0, np.array([0, 1, 2])) == 6
    assert df.fit.sse(0, df.columns[1:]).tolist() == [10, 14]
    assert df.fit.n(0, by=np.array(["a", "b", "a"])).tolist() == [2, 1]
    two_levels = df.set_axis(pd.MultiIndex.from_product([["a"], list("ypq")]), axis=1)
    assert two_levels.fit.sse(("a", "y"), ("a", "p")) == 10


def test_index_with_one_name_per_row_is_ambiguous_only_for_keys():
    df = DATA[:2].to_pandas()
    assert df.fit.n("y", df.columns[-2:]).to_dict() == {"m1": 2, "m2": 2}
    with pytest.raises(ValueError, match="could name columns or hold a value a row"):
        df.fit.n("y", by=df.columns[:2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: fit.r2(["y", "m1"], "m2"), TypeError, "truth is one column, but is a list"),
        (lambda fit: fit.ols(["y", "m1"], "m2"), TypeError, "truth is one column, but is a list"),
        (
            lambda fit: fit.r2("y", "m1", weights=["m2"]),
            TypeError,
            "weights is one column, but is a list",
        ),
        (
            lambda fit: fit.plot.predicted(["y"], "m1"),
            TypeError,
            "truth is one column, but is a list",
        ),
        (lambda fit: fit.r2("y", {"m1", "m2"}), TypeError, "a set has no order"),
        (lambda fit: fit.r2("y", "m1", by=cs.date()), ValueError, "matches no column"),
    ],
)
def test_invalid_column_argument_raises(backend, call, error, message):
    with pytest.raises(error, match=message):
        call(backend(DATA).fit)
