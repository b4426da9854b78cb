"""Writing and reading model files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.regression_cases import generate_mixed_frame, to_list
from support.stored_models import FIXTURE_DIRECTORY, MODELS, ROWS

import fitexpr as fx

DATA = generate_mixed_frame().with_columns(
    secret=pl.lit("hidden"), c=pl.col("b").cast(pl.Enum(["yes", "no"]))
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.parquet"


@pytest.mark.parametrize(
    ("backend", "formula", "by"),  # each pair of values occurs once
    [
        ("pandas", "log(y) ~ poly(x, 2) + a", None),
        ("pandas", "y ~ x | a", ["c", "g"]),
        ("pandas", "y ~ 0 + scale(x):a", "g"),
        ("polars", "log(y) ~ poly(x, 2) + a", "g"),
        ("polars", "y ~ x | a", None),
        ("polars", "y ~ 0 + scale(x):a", ["c", "g"]),
        ("lazy", "log(y) ~ poly(x, 2) + a", ["c", "g"]),
        ("lazy", "y ~ x | a", "g"),
        ("lazy", "y ~ 0 + scale(x):a", None),
    ],
    indirect=["backend"],
    ids=str,
)
def test_round_trip_preserves_tables_and_predictions_in_both_libraries(backend, path, formula, by):
    model = backend(DATA).fit.ols(formula, by=by, weights="w")
    new = generate_mixed_frame(20, seed=1).with_columns(c=pl.col("b").cast(DATA["c"].dtype))
    model.write_parquet(path)
    expected = backend.to_polars(model.predict(backend(new), interval="prediction"))
    for library in ("polars", "pandas"):
        stored = fx.read_model(path, host=library)
        assert_frame_equal(stored.predict(new, interval="prediction"), expected)
        np.testing.assert_allclose(stored.predict(new.to_pandas(), interval="prediction"), expected)
    stored = fx.read_model(path)
    for get_table in (fx.Model.summary, fx.Model.coefficients, lambda m: m.anova(type=3)):
        actual = get_table(stored)
        actual = actual.lazy() if backend.kind == "lazy" else actual
        assert_frame_equal(backend.to_polars(actual), backend.to_polars(get_table(model)))
    with_rows = stored.with_rows(backend(DATA))
    assert_frame_equal(
        *(backend.to_polars(m.coefficients(errors="HC1")) for m in (with_rows, model))
    )


def test_round_trip_with_effects_that_share_key_names(backend, path):
    model = backend(DATA).fit.ols("y", "x", absorb=[("a", "b"), "month", "g"], by="g")
    model.write_parquet(path)
    assert to_list(fx.read_model(path).predict(DATA)) == pytest.approx(to_list(model.predict()))


def test_round_trip_of_empty_model(path):
    DATA.clear().fit.ols("y ~ center(x) + a | b", by="g").write_parquet(path)
    assert fx.read_model(path).predict(DATA).null_count() == DATA.height


def test_round_trip_preserves_pandas_labels(path):
    df = pd.DataFrame(
        {0: [1.0, 2, 4, 3], 1: [0, 1, 2, 5], 2: pd.Categorical(list("bbaa"), list("ba"))}
    )
    model = df.groupby(2, observed=True).fit.ols(0, [1])
    model.write_parquet(path)
    pd.testing.assert_frame_equal(fx.read_model(path).coefficients(), model.coefficients())


def test_file_is_plain_parquet_without_rows(path):
    pl.concat([DATA] * 50).fit.ols("y ~ x + a", by="g").write_parquet(path)
    assert pd.read_parquet(path).shape == (2, 3)
    assert b"hidden" not in path.read_bytes()
    with pytest.raises(ValueError, match="stored model has none"):
        fx.read_model(path).diagnostics()


@pytest.mark.parametrize("name", MODELS)
def test_format_1_fixtures_predict_as_new_fits(name):
    stored = fx.read_model(FIXTURE_DIRECTORY / f"{name}_v1.parquet")
    actual, expected = (m.predict(ROWS, interval="prediction") for m in (stored, MODELS[name]()))
    assert not actual["low"].has_nulls()
    assert_frame_equal(actual, expected, rel_tol=1e-10)


@pytest.mark.filterwarnings("ignore::polars.exceptions.UnstableWarning")
def test_corrupted_file_is_rejected(path):
    DATA.fit.ols("y ~ x", by="g").write_parquet(path)
    rows = pl.read_parquet(path)
    header = json.loads(pl.read_parquet_metadata(path)["fitexpr.model"])
    cases = [
        (rows.with_columns(pl.col("fit.numbers") * 2), header, "checksum"),
        (rows.with_columns(pl.col("key.g") + 1), header, "checksum"),
        (rows.head(1), header, "checksum"),
        (rows.drop("key.g"), header, "was edited"),
        (rows, header | {"job": header["job"] | {"intercept": False}}, "checksum"),
        (rows, header | {"format": 99}, "upgrade fitexpr"),
    ]
    for edited_rows, edited_header, message in cases:
        edited_rows.write_parquet(path, metadata={"fitexpr.model": json.dumps(edited_header)})
        with pytest.raises(ValueError, match=message):
            fx.read_model(path)


def test_wrong_reader_error_names_correct_reader(path):
    DATA.fit.ols("y ~ x").write_parquet(path)
    with pytest.raises(ValueError, match=r"holds a model: read it with fx\.read_model"):
        fx.read_moments(path)
    DATA.fit.moments("y", "x").write_parquet(path)
    with pytest.raises(ValueError, match=r"holds a state: read it with fx\.read_moments"):
        fx.read_model(path)


def test_failed_write_keeps_existing_file(path):
    path.write_text("old")
    with pytest.raises(TypeError, match="reads its columns by name, unlike 'x'"):
        DATA.fit.ols("y", pl.col("x").log()).write_parquet(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
