"""`Model`: lazy fitting, pickling without rows, and which new rows it can predict."""

import copy
import pickle
from itertools import cycle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.interfaces import make_frame
from support.regression_cases import to_list

X = pl.col("x")
LINE = make_frame(x=[1, 2, 3, 4], y=[10, 20, 30, 40])


def generate_frame(row_count=20_000):
    x, z, noise = np.random.default_rng(0).normal(size=(3, row_count))
    g = np.arange(row_count) % 3
    return pl.DataFrame({"g": g, "x": x, "z": z, "y": x + noise, "secret": "hidden"})


@pytest.mark.parametrize("lazy", [False, True])
def test_expression_across_rows_cannot_predict_new_frame(lazy):
    data = LINE.lazy() if lazy else LINE
    centered = data.fit.ols("y", X - X.mean())
    assert to_list(centered.predict()) == [10, 20, 30, 40]
    for model in (centered, data.fit.ols("y", "x", by=(X.median() < X).alias("high"))):
        with pytest.raises(TypeError, match="depends on other rows"):
            model.predict(LINE.tail(1))
    assert to_list(data.fit.ols("y", X * 2 + 1).predict(LINE.tail(1))) == [40]


def test_lazy_model_keeps_first_fit_after_file_changes(tmp_path):
    path = tmp_path / "rows.csv"
    LINE.write_csv(path)
    model = pl.scan_csv(path).fit.ols("y", "x")
    new = make_frame(x=[5])
    classical, robust = model.coefficients(), model.coefficients(errors="HC1")
    assert to_list(model.predict(new)) == [50]
    LINE.with_columns(y=X * X).write_csv(path)
    assert to_list(model.predict(new)) == [50]
    for table in (classical, model.coefficients()):
        assert table.collect()["estimate"].to_list() == [0, 10]
    error = pl.exceptions.ComputeError if pl.__version__.startswith("1.") else ValueError
    with pytest.raises(error, match="need the rows that were fitted"):
        robust.collect()


def test_lazy_model_reads_rows_once_for_all_tables():
    reads = []
    model = LINE.lazy().map_batches(lambda rows: reads.append(1) or rows).fit.ols("y", "x")
    tables = [model.summary(), model.coefficients(), model.predict(LINE.lazy())]
    assert not reads
    assert [table.collect().height for table in tables] == [1, 2, 4]
    assert len(reads) == 1


def test_mutating_input_array_does_not_affect_model():
    x = np.array([1.0, 2, 3, 4])
    model = LINE.fit.ols("y", x)
    x[:] = 0
    assert to_list(model.predict()) == [10, 20, 30, 40]


def test_pickled_model_holds_no_rows(backend):
    data = backend(generate_frame())
    model = data.fit.ols("y", ["x", "z"], by="g")
    payload = pickle.dumps(model)
    assert len(payload) < 8000
    assert b"hidden" not in payload
    restored = pickle.loads(payload)
    for table in ("summary", "coefficients", "anova"):
        assert_frame_equal(*(backend.to_polars(getattr(m, table)()) for m in (restored, model)))
    assert to_list(restored.predict(data)) == to_list(model.predict())

    for method in (
        restored.predict,
        restored.residuals,
        lambda: restored.coefficients(errors="HC3"),
    ):
        with pytest.raises(ValueError, match=r"stored model has none: use model\.with_rows"):
            method()
    with_rows = restored.with_rows(data)
    assert to_list(with_rows.residuals()) == to_list(model.residuals())
    assert_frame_equal(
        *(backend.to_polars(m.coefficients(errors="HC3")) for m in (with_rows, model))
    )
    with backend.raises(ValueError, match="need the rows that were fitted"):
        backend.to_polars(restored.with_rows(data.head(999)).coefficients(errors="HC3"))
    assert to_list(copy.deepcopy(model).residuals()) == to_list(model.residuals())


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: data.fit.ols(data["y"], data["x"].to_numpy(), by=data["g"]),
        lambda data: data.fit.ols("y", X + data["z"]),
        lambda data: (
            data.to_pandas().groupby(data["g"].to_numpy(), as_index=False).fit.ols("y", "x")
        ),
    ],
)
def test_pickled_model_of_array_inputs_holds_no_rows(fit_model):
    model = fit_model(generate_frame())
    payload = pickle.dumps(model)
    assert len(payload) < 8000
    assert repr(pickle.loads(payload).summary()) == repr(model.summary())


def test_pickled_group_by_model_predicts_by_keys():
    df = generate_frame(60).to_pandas()
    model = df.groupby("g", sort=False).fit.ols("y", "x")
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(model)).predict(df), model.predict())


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("constant", [0, 2, 0.1])
def test_constant_predictor_predicts_only_at_fitted_value(backend, constant, offset):
    value = constant + offset
    data = make_frame(g=[1, 1, 2, 2], x=[value, value, 0, 1], y=[1, 3, 0, 1])
    new = backend(make_frame(g=[1, 1, 1, 2], x=[value, value + 1, 200, 200]))
    model = backend(data).fit.ols("y", "x", by="g")
    assert to_list(model.predict(new)) == [2, None, None, 200]
    assert to_list(pickle.loads(pickle.dumps(model)).predict(new)) == [2, None, None, 200]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("backend", "seed"),
    list(zip(cycle(["pandas", "polars", "lazy"]), range(8))),
    indirect=["backend"],
)
def test_row_is_predicted_only_within_span_of_fitted_rows(backend, seed, intercept):
    rng = np.random.default_rng(seed)
    rank, width = rng.integers(1, 4), 5
    basis = rng.normal(size=(rank, width)) * 10.0 ** rng.integers(-6, 7, width)
    shift = rng.choice([0, 100]) * intercept * abs(basis[0])
    inside = rng.normal(size=(40, rank)) * np.repeat([1, 1, 1, 1000], 10)[:, None] @ basis + shift
    outside = inside[:10].copy()
    outside += 0.01 * rng.normal(size=(10, width)) * abs(basis).max(axis=0)
    names, slopes = list("abcde"), rng.normal(size=width) / abs(basis).max(axis=0)
    data = pl.DataFrame(inside[:20], schema=names).with_columns(y=inside[:20] @ slopes)
    model = backend(data).fit.ols("y", names, intercept=intercept)
    new_frame = pl.DataFrame(np.vstack([inside, outside]), schema=names)
    predictions = to_list(model.predict(backend(new_frame)))
    assert predictions[40:] == [None] * 10
    assert predictions[:40] == pytest.approx(inside @ slopes, rel=1e-7)


def test_predict_rejects_narrower_dtype_and_selectors():
    data = pl.DataFrame({"x": [1, 2, 4, 7], "p": [2, 2, 3, 7], "y": [1, 4, 16, 49]})
    model = data.fit.ols("y", pl.col("x") * pl.col("x"))
    assert model.predict(pl.DataFrame({"x": [20.0]})).item() == pytest.approx(400)
    with pytest.raises(TypeError, match="fitted on 'x' as Int64, but here it is Int8"):
        model.predict(pl.DataFrame({"x": [20]}, {"x": pl.Int8}))
    for predictor in (pl.nth(0) * 2, pl.sum_horizontal(pl.exclude("y"))):
        with pytest.raises(TypeError, match="has a selector"):
            data.fit.ols("y", predictor).predict(data)
