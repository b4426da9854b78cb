"""Several models in wide and long data, scored on common cases."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.key_cases import TWO_MODELS

LONG = TWO_MODELS.unpivot(
    ["zed", "shy"], index=["case", "g", "y"], variable_name="who", value_name="p"
)
COUNTS = {"metrics": ["n", "n_missing", "sse"]}


def test_wide_models_are_scored_on_common_cases(backend):
    table = backend.to_polars(
        backend(TWO_MODELS).fit.summary("y", ["zed", "shy"], by="g", **COUNTS)
    )
    assert table.columns == ["g", "model", "n", "n_missing", "sse"]
    assert table.rows() == [
        ("a", "zed", 3, 1, 1),
        ("a", "shy", 3, 1, 0),
        ("b", "zed", 3, 0, 4),  # "shy" has no prediction in b
        ("b", "shy", 0, 3, None),
    ]


@pytest.mark.parametrize("rows", ["common", "each"])
@pytest.mark.parametrize("by", [None, "g"])
def test_long_data_matches_wide_data(backend, by, rows):
    options = {"by": by, "rows": rows, "metrics": ["n", "n_missing", "r2", "median_ae"]}
    long = backend(LONG.sample(fraction=1, shuffle=True, seed=0))
    assert_frame_equal(
        backend.to_polars(long.fit.summary("y", "p", model="who", on="case", **options)),
        backend.to_polars(backend(TWO_MODELS).fit.summary("y", ["shy", "zed"], **options)),
    )


@pytest.mark.parametrize("uses_arrow", [False, True])
def test_nan_and_null_are_same_case_and_same_model(backend, uses_arrow):
    columns = {"who": [1, 1, np.nan, None], "case": [1, np.nan, 1, None], "y": [1, 2, 3, 4]}
    data = pl.DataFrame({k: pl.Series(v, dtype=pl.Float64) for k, v in columns.items()})

    def compute_scores(rows):
        rows = rows.with_columns(p=0)
        rows = rows.to_pandas(use_pyarrow_extension_array=True) if uses_arrow else backend(rows)
        table = rows.fit.summary("y", "p", model="who", on="case", **COUNTS)
        return pl.from_pandas(table.reset_index()) if uses_arrow else backend.to_polars(table)

    assert compute_scores(data).rows() == [(1, 2, 0, 5), (None, 2, 0, 25)]
    with backend.raises(ValueError, match="repeats the case"):
        compute_scores(data.with_columns(who=1)[1::2])


def test_rows_each_scores_all_rows_of_each_model(backend):
    table = backend.to_polars(backend(TWO_MODELS).fit.n("y", ["zed", "shy"], rows="each"))
    assert table.rows() == [("zed", 7), ("shy", 3)]


def test_pandas_groupby_with_dropped_keys_supports_multiple_models():
    nullable_key = pl.when(pl.col("g") == "a").then("g")
    long, wide = (
        data.with_columns(nullable_key).to_pandas().groupby("g") for data in (LONG, TWO_MODELS)
    )
    expected = {("a", "shy"): 0, ("a", "zed"): 1}
    assert long.fit.sse("y", "p", model="who", on="case").to_dict() == expected
    assert wide.fit.sse("y", ["shy", "zed"]).to_dict() == expected


def test_repeated_or_unidentified_case_raises(backend):
    with backend.raises(ValueError, match="model 'zed' repeats the case case=0"):
        backend.to_polars(
            backend(pl.concat([LONG, LONG[:1]])).fit.r2("y", "p", model="who", on="case")
        )
    with pytest.raises(TypeError, match="model= needs on="):
        backend(LONG).fit.r2("y", "p", model="who")


def test_common_cases_remove_advantage_of_skipping_cases(backend, reference_data):
    covid = pl.read_csv(reference_data / "real" / "scoringutils_covid_point_forecasts.csv")
    case = ["location", "target_type", "forecast_date", "horizon"]

    def compute_scores(**options):
        table = backend(covid).fit.summary(
            "observed", "predicted", model="model", on=case, **options
        )
        return {row["model"]: (row["n"], row["r2"]) for row in backend.to_polars(table).to_dicts()}

    common, per_model = compute_scores(), compute_scores(rows="each")
    assert common["UMass-MechBayes"] == pytest.approx((119, 0.943), abs=5e-4)
    assert common["EuroCOVIDhub-ensemble"] == pytest.approx((119, 0.962), abs=5e-4)
    assert per_model["UMass-MechBayes"][1] == pytest.approx(0.93, abs=5e-3)
    assert per_model["EuroCOVIDhub-ensemble"][1] == pytest.approx(0.47, abs=5e-3)
