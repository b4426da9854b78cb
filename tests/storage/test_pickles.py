"""Pickles of states and models name only the package's public loaders."""

import enum
import pickle
import pickletools

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import released_cases as cases
from support.released_cases import PANDAS_ROWS, ROWS

import fitexpr as fx


def round_trip(value):
    """Return the unpickled copy, after checking that the pickle names nothing private."""
    data = pickle.dumps(value, protocol=2)  # It writes each name as one GLOBAL opcode.
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    loader = "unpickle_state" if isinstance(value, fx.State) else "unpickle_model"
    assert {name for name in names if name.startswith("fitexpr")} == {f"fitexpr {loader}"}
    assert b"fitexpr." not in data  # This also covers serialized expressions.
    return pickle.loads(data)


def assert_tables_equal(actual, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected)
    else:
        assert_frame_equal(actual, expected)


@pytest.mark.parametrize("name", ["user_loss", "slices", "expression", "wide"])
def test_state_round_trips_and_adds(name, isolated_registry):
    rows, pred, options = cases.create_state_cases()[name]
    state, metrics = rows.fit.moments("y", pred, **options), options["metrics"]
    restored = round_trip(state)
    assert_tables_equal(restored.summary(metrics=metrics), state.summary(metrics=metrics))
    assert_tables_equal(*((s + state).summary(metrics=metrics) for s in (restored, state)))


def test_pickled_state_keeps_the_fingerprint_of_a_user_loss(isolated_registry):
    fx.register_metric("cost", loss=lambda truth, pred: abs(truth - pred))
    restored = round_trip(ROWS.fit.moments("y", "x", metrics="cost"))
    fx.register_metric("cost", loss=lambda truth, pred: truth - pred)
    with pytest.raises(ValueError, match="kept another loss"):
        restored.summary(metrics="cost")


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2027-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
        pd.CategoricalIndex([2, 1], categories=[2, 3, 1]),
        pd.Index([2**60 + 1, 0.5], dtype=object),
        pd.Index(list(Color)),
    ],
    ids=["period", "interval", "categorical", "mixed", "unordered"],
)
def test_pickle_keeps_keys_that_parquet_cannot(labels):
    grouped = PANDAS_ROWS.assign(key=labels.repeat(24)).groupby("key", sort=False, observed=True)
    for original in (grouped.fit.moments("y", "x", metrics="n"), grouped.fit.ols("y", "x")):
        assert_tables_equal(round_trip(original).summary(), original.summary())


@pytest.mark.parametrize("name", cases.MODELS)
def test_model_round_trips(name):
    model = cases.MODELS[name]()
    restored = round_trip(model)
    assert_tables_equal(restored.coefficients(), model.coefficients())
    assert restored.predict(ROWS).equals(model.predict(ROWS))


@pytest.mark.parametrize(
    ("rows", "binned"), [(ROWS, pl.col("z") * 2), (ROWS.lazy(), "z")], ids=["eager", "lazy"]
)
def test_model_keeps_polars_expressions_and_their_input_types(rows, binned):
    predictors = [pl.col("x").log(), fx.bins(binned, [10])]
    model = rows.fit.ols("y", predictors, by=pl.col("firm") % 2)
    restored = round_trip(model)
    assert_frame_equal(restored.coefficients(), model.coefficients())
    assert restored.predict(ROWS).equals(model.predict(ROWS))
    with pytest.raises(TypeError, match="fitted on 'x' as Float64"):
        restored.predict(ROWS.cast({"x": pl.Float32}))


@pytest.mark.skipif(not hasattr(pd, "col"), reason="pd.col needs pandas 3")
def test_model_keeps_pandas_expressions():
    predictors = [pd.col("x").clip(upper=9) ** 2, pd.col("kind").map({"u": 1, "v": 2, "w": 4})]
    model = PANDAS_ROWS.fit.ols("y", predictors)
    pd.testing.assert_series_equal(round_trip(model).predict(PANDAS_ROWS), model.predict())


def test_model_fitted_on_data_still_rejects_new_rows():
    restored = round_trip(ROWS.fit.ols("y", ROWS["x"]))
    with pytest.raises(TypeError, match="'x' was given as data"):
        restored.predict(ROWS)


@pytest.mark.parametrize("method", ["moments", "ols"])
def test_pickle_of_a_newer_format_is_rejected(method):
    loader, (payload,) = getattr(ROWS.fit, method)("y", "x").__reduce__()
    with pytest.raises(ValueError, match=r"pickled .* has format version 99.*upgrade fitexpr"):
        loader(payload | {"format": 99})
