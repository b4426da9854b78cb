"""pandas frames and group-bys: native `agg`, in-place mutation and result alignment."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.interfaces import ignore_inplace_warning

import fitexpr as fx


@pytest.fixture
def df():
    return pd.DataFrame({"store": list("aaabb"), "y": [1, 2, 3, 0, 2], "pred": [1, 2, 4, 0, 2]})


def test_metrics_work_in_pandas_agg_transform_and_apply(df):
    grouped = df.groupby("store")
    result = grouped.agg(sst=("y", fx.sst), r2=("y", lambda y: y.fit.r2(df["pred"])))
    assert result.to_dict("list") == {"sst": [2, 2], "r2": [0.5, 1]}
    assert grouped["pred"].transform(fx.sst).tolist() == pytest.approx([14 / 3] * 3 + [2] * 2)
    assert grouped[["y", "pred"]].apply(lambda d: d.fit.r2("y", "pred")).tolist() == [0.5, 1]


@pytest.fixture(params=["int64", "object", "category"])
def mutable_df(request):
    keys = pd.Series([2, 1, 2, 1], dtype=request.param)
    return pd.DataFrame({"g": keys, "y": [np.nan, 3, 20, 1], "p": 0.0})


@pytest.mark.parametrize("has_cached_codes", [True, False])
@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize(
    "mutate",
    [
        lambda df: df.dropna(inplace=True),
        lambda df: df.sort_values("y", inplace=True),
        lambda df: df.sort_values("y", inplace=True, ignore_index=True),
    ],
)
@ignore_inplace_warning
def test_group_by_raises_after_rows_change(mutable_df, mutate, sort, has_cached_codes):
    grouped = mutable_df.groupby("g", sort=sort, observed=True)
    if has_cached_codes:
        grouped.sum()
    mutate(mutable_df)
    for compute in (
        lambda: grouped.fit.mae("y", "p"),
        lambda: grouped["y"].fit.mae(mutable_df["p"]),
        lambda: grouped.fit.agg(n=pl.len()),
    ):
        with pytest.raises(ValueError, match="changed after groupby"):
            compute()


@pytest.mark.parametrize("has_cached_codes", [True, False])
@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize("edit", ["cell", "column", "removal"])
def test_group_by_matches_pandas_after_key_is_mutated(mutable_df, edit, sort, has_cached_codes):
    grouped = mutable_df.groupby("g", sort=sort, observed=True)
    if has_cached_codes:
        grouped.sum()
    if edit == "cell":
        mutable_df.loc[1, "g"] = 2
    elif edit == "column":
        mutable_df["g"] = [1, 2, 1, 2]
    else:
        del mutable_df["g"]
    assert grouped.fit.mae("y", "p").to_dict() == pytest.approx(grouped["y"].mean().to_dict())


@ignore_inplace_warning
def test_accessor_reflects_frame_mutation(mutable_df):
    accessor = mutable_df.fit
    mutable_df.drop(index=[2, 3], inplace=True)
    assert accessor.summary("y", "p", metrics=["n", "n_missing", "mae"]).values.tolist() == [
        [1, 1, 3]
    ]


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda df: df.fit.ols("y", "x", by="g"),
        lambda df: df.fit.ols(df["y"], df["x"].to_numpy(), by=df["g"]),
        lambda df: df.groupby("g").fit.ols("y", "x"),
        lambda df: df.groupby("g", sort=False).fit.ols("y", "x"),
    ],
)
@ignore_inplace_warning
def test_model_is_isolated_from_frame_mutation(fit_model):
    df = pd.DataFrame({"g": [2, 2, 2, 1, 1, 1], "x": [0.0, 1, 2] * 2, "y": [0.0, 3, 0, 1, 2, 3]})
    model = fit_model(df)
    df.loc[0, ["g", "x", "y"]] = [1, 50, 50]
    df.sort_values("y", inplace=True)
    assert model.residuals().tolist() == pytest.approx([-1, 2, -1, 0, 0, 0], abs=1e-12)


def test_group_by_rejects_by_argument(df):
    with pytest.raises(TypeError, match="already has its keys"):
        df.groupby("store").fit.summary("y", "pred", by="y")


MISSING_KEY_DATA = pd.DataFrame(
    {
        "category": pd.Categorical(["v", None, "u", "u", None, "v"], categories=["v", "z", "u"]),
        "rating": pd.Categorical([2, 1, None, 2, 2, 1]),
        "integer": [2, 1, 1, 2, 2, 1],
        "text": ["q", "p", "p", None, "q", "q"],
        "y": [1.0, 2, 3, 4, 5, 6],
        "pred": 0.0,
    }
).eval("squared_error = y ** 2")


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize(
    "by", [["category", "integer"], ["text", "category"], ["category", "rating"]], ids="-".join
)
def test_missing_categorical_key_aligns_with_pandas(by, sort, observed):
    grouped = MISSING_KEY_DATA.groupby(by, dropna=False, observed=observed, sort=sort)
    expected = grouped["squared_error"].sum()
    group_count = len(MISSING_KEY_DATA.drop_duplicates(by))
    for actual in (
        grouped.fit.sse("y", "pred"),
        grouped["y"].fit.sse(MISSING_KEY_DATA["pred"]),
        grouped.fit.summary("y", "pred", metrics="sse")["sse"],
        grouped.fit.agg(sse=fx.sse("y", "pred"))["sse"],
    ):
        assert actual.index.equals(expected.index)
        assert (actual / expected).dropna().tolist() == pytest.approx([1] * group_count)
