"""Adding states, and writing them to Parquet files."""

import json
import pickle
import subprocess
import sys
from datetime import date, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil import tz
from hypothesis import given, settings
from polars.testing import assert_frame_equal
from support import stored_states
from support.exact import assert_accurate, compute_exact_sums, draw_ill_conditioned_frame
from support.key_cases import LABELS, TWO_MODELS, aggregate_with_polars, sample_keyed_frame

import fitexpr as fx
from fitexpr.backends.polars.compat import write_parquet_with_metadata

FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "state_v1.parquet"
ROWS = pl.DataFrame({"g": ["a", "a", None], "y": [1, 2, 3], "p": [1, 2, 4], "w": [1, 2, 3]})


def test_sum_of_daily_states_matches_summary_of_rows(backend, tmp_path):
    data = sample_keyed_frame(400, store=pl.Series(["b", "a", None]), day=pl.Series([1, 2, 3]))
    data = data.with_columns(pl.col("y", "p") + 1e9)
    for (day,), rows in data.group_by("day"):
        backend(rows).fit.moments("y", "p", by=["day", "store"]).write_parquet(tmp_path / f"{day}")
    state = sum(map(fx.read_moments, tmp_path.iterdir()))
    metrics = ["n", "sst", "ssr", "r2", "corr", "mae", "max_error", "poisson_deviance"]
    for by in (None, "store", []):
        actual = state.summary(by=by, metrics=metrics)
        expected = data.fit.summary(
            "y", "p", by=["day", "store"] if by is None else by, metrics=metrics
        )
        actual = backend.to_polars(actual) if backend.kind == "pandas" else actual
        assert_frame_equal(actual, expected, rel_tol=1e-12, abs_tol=1e-14)


@settings(max_examples=30)
@given(data=draw_ill_conditioned_frame())
def test_added_states_meet_accuracy_bound(data):
    parts = [part.fit.moments("y", "p", weights="w", metrics="r2") for part in data.iter_slices(23)]
    state, sums = sum(parts), compute_exact_sums(data["y"], data["p"], data["w"])
    assert_accurate(lambda name: state.summary(metrics=name).item(), sums)


@pytest.mark.parametrize("kind", LABELS)
def test_polars_keys_round_trip(kind, tmp_path):
    data = sample_keyed_frame(30, k=LABELS[kind].extend_constant(None, 1))
    data.fit.moments("y", "p", by="k").write_parquet(tmp_path / "state")
    assert_frame_equal(
        fx.read_moments(tmp_path / "state").summary(), data.fit.summary("y", "p", by="k")
    )


@pytest.mark.parametrize("kind", ["int", "bool", "text", "enum", "zoned", "float", "duration"])
def test_pandas_keys_round_trip(kind, tmp_path):
    df = sample_keyed_frame(30, k=LABELS[kind]).to_pandas()
    df.fit.moments("y", "p", by="k").write_parquet(tmp_path / "state")
    actual, expected = (
        fx.read_moments(tmp_path / "state").summary(),
        df.fit.summary("y", "p", by="k"),
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_polars_and_pandas_states_add():
    state = ROWS.fit.moments("y", "p", by="g") + ROWS.to_pandas().fit.moments("y", "p", by="g")
    assert state.summary(metrics="n").rows() == [("a", 4), (None, 2)]


def test_added_states_score_models_on_common_cases(tmp_path):
    first, second = (
        part.fit.moments("y", ["zed", "shy"]) for part in (TWO_MODELS[:4], TWO_MODELS[4:])
    )
    second.write_parquet(tmp_path / "state")
    state = fx.read_moments(tmp_path / "state") + first
    assert_frame_equal(state.summary(), TWO_MODELS.fit.summary("y", ["zed", "shy"]))


def test_format_1_file_matches_summary_of_rows():
    """The file holds y = 1, 2, 3, 4 and p = 1, 2, 3, 6, weighted 1, 1, 1, 5, in two stores."""
    state = fx.read_moments(FORMAT_1_PATH)
    assert state.summary(metrics="n").rows() == [
        ("a", date(2027, 1, 1), 2),
        (None, date(2027, 1, 1), 2),
    ]
    rows = {"truth": [1, 2, 3, 4], "pred": [1, 2, 3, 6], "weights": [1, 1, 1, 5]}
    excluded = ("median_ae", "within_r2", "n_baseline", "n_scale", "rmsse", "spearman", "gini")
    excluded += ("coverage", "interval_width", "interval_score")
    options = {"metrics": [name for name in fx.metrics() if name not in excluded]}
    options |= {"n_predictors": 1, "power": 1.5, "normalizer": "range"}
    actual = state.summary(by=[], **options).row(0, named=True)
    assert actual["r2"] == pytest.approx(-21 / 19)
    expected = fx.summary(**rows, baseline=2, scale=2, **options)
    assert actual | {"n_baseline": 4, "n_scale": 4} == pytest.approx(expected, rel=1e-12, abs=0)
    assert state.summary(by=[], metrics=["mase", "rmsse"]).row(0) == (5 / 8, (5 / 8) ** 0.5)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: ROWS.fit.moments("y", "p"), "keys"),
        (lambda: ROWS.fit.moments("y", "p", by="g", weights="w"), "columns"),
        (lambda: ROWS.fit.moments("y", "p", by="g", metrics="mae"), "terms"),
        (lambda: ROWS.with_columns(g=1).fit.moments("y", "p", by="g"), "the key 'g'"),
    ],
)
def test_mismatched_states_do_not_add(backend, other, message):
    with pytest.raises(ValueError, match=f"not match.*{message}|{message}.*not match"):
        backend(ROWS).fit.moments("y", "p", by="g") + other()


def test_unavailable_metric_or_key_raises():
    state = ROWS.fit.moments("y", "p", by="g")
    with pytest.raises(ValueError, match="median_ae cannot merge"):
        state.summary(metrics="median_ae")
    with pytest.raises(ValueError, match="median_ae cannot merge"):
        ROWS.fit.moments("y", "p", metrics="median_ae")
    with pytest.raises(ValueError, match=r"did not keep sum\(huber,delta=2.0\)"):
        state.summary(metrics="huber", delta=2)
    with pytest.raises(ValueError, match="unknown key 'G'"):
        state.summary(by="G")


def write_with_header(frame, path, header):
    with path.open("wb") as file:
        write_parquet_with_metadata(frame, file, {"fitexpr": header})


def test_invalid_file_raises(tmp_path):
    path, valid_frame = tmp_path / "state", pl.read_parquet(FORMAT_1_PATH)
    header = pl.read_parquet_metadata(FORMAT_1_PATH)["fitexpr"]

    def assert_read_fails(message):
        with pytest.raises(ValueError, match=message):
            fx.read_moments(path)

    path.write_bytes(FORMAT_1_PATH.read_bytes()[:-20])
    assert_read_fails("damaged, or is not Parquet")
    valid_frame.write_parquet(path)
    assert_read_fails("not a state written by fitexpr")
    write_with_header(valid_frame, path, json.dumps(json.loads(header) | {"format": 3}))
    assert_read_fails("format version 3.*upgrade")
    for edit in (pl.col("fit.sst") + 1, pl.col("store").fill_null("b")):
        write_with_header(valid_frame.with_columns(edit), path, header)
        assert_read_fails("checksum")
    write_with_header(valid_frame.rename({"store": "shop"}), path, header)
    assert_read_fails("its columns are not")


def assert_tables_equal(actual, expected):
    if isinstance(expected, pl.DataFrame):
        assert_frame_equal(actual, expected)
    else:
        pd.testing.assert_frame_equal(actual, expected)


def round_trip(state, directory, **options):
    state.write_parquet(directory / "state")
    return fx.read_moments(directory / "state", **options)


@pytest.mark.parametrize("models", stored_states.MODELS)
@pytest.mark.parametrize("library", ["polars", "pandas"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_file_of_each_format_adds_to_current_state(version, library, models, isolated_registry):
    stored_states.register_loss()
    old = fx.read_moments(FORMAT_1_PATH.parent / version / f"{library}_{models}.parquet")
    new, metrics = stored_states.compute_state(library, models), stored_states.METRICS

    def summarize(state):
        actual = state.summary(metrics=metrics)
        if library == "polars":
            return actual
        actual = actual.reset_index().astype(object)  # Only the values must match.
        return actual.where(actual.notna(), None)

    assert_tables_equal(summarize(old), summarize(new))
    assert_tables_equal(summarize(old + new), summarize(new + new))
    assert_tables_equal(summarize(new + old), summarize(new + new))


def test_format_1_file_with_unnamed_key_opens():
    state = fx.read_moments(FORMAT_1_PATH.parent / "v1" / "unnamed_key.parquet")
    assert state.summary(metrics="n").rows() == [(1, 2), (2, 1)]


@pytest.mark.parametrize("name", ["state_v1.parquet", "v2/polars_wide.parquet"])
def test_file_columns_are_matched_by_name(name, tmp_path):
    path = FORMAT_1_PATH.parent / name
    frame, header = pl.read_parquet(path), pl.read_parquet_metadata(path)["fitexpr"]
    write_with_header(frame[frame.columns[::-1]], tmp_path / "state", header)
    state, reordered = fx.read_moments(path), fx.read_moments(tmp_path / "state")
    assert_frame_equal((reordered + state).summary(), (state + state).summary())


@pytest.mark.parametrize(
    ("name", "pred"),
    [
        ("", "p"),
        ("^g$", ["p", "w"]),
        ("*", "p"),
        ("model", "p"),
        ("model", ["p", "w"]),
        ("fit.n", ["p", "w"]),
        ("n", "p"),
    ],
)
def test_key_with_special_name_round_trips(backend, name, pred, tmp_path):
    rows = backend(pl.DataFrame({name: ROWS["g"], **ROWS.drop("g").to_dict()}))
    state = rows.fit.moments("y", pred, by=name)
    actual = (round_trip(state, tmp_path) + state).summary(by=name, metrics="n")
    assert_tables_equal(actual, (state + state).summary(metrics="n"))
    assert next(iter(actual.index.names if backend.kind == "pandas" else actual.columns)) == name
    assert actual.to_numpy()[:, -1].tolist() == np.repeat([4, 2], len(pred)).tolist()


@pytest.mark.parametrize("kind", LABELS)
def test_key_name_is_not_regex_for_any_key_type(kind, tmp_path):
    plain = sample_keyed_frame(30, k=LABELS[kind].extend_constant(None, 1))
    rows = plain.rename({"k": "^k$"})
    for part in [rows] if kind in ("struct", "int128") else [rows, rows.to_pandas()]:
        state = round_trip(part.fit.moments("y", "p", by="^k$"), tmp_path, host="polars")
        assert state.summary(metrics="n").columns == ["^k$", "n"]
        assert sorted(state.summary()["n"]) == sorted(aggregate_with_polars(plain, ["k"])["n"])


@pytest.mark.parametrize("labels", [range(4), [(c, 1) for c in "gypw"], [1.5, "1.5", 2, 3]])
def test_non_string_pandas_labels_round_trip(labels, tmp_path):
    df = ROWS.to_pandas().set_axis(pd.Index(labels, tupleize_cols=False), axis=1)
    key, truth, *models = labels
    state = df.fit.moments(truth, models, by=[key])
    for total in (round_trip(state, tmp_path) + state, state + round_trip(state, tmp_path)):
        table = total.summary(by=[key], metrics="n")
        assert table.index.names == [key, "model"]
        assert table["n"].tolist() == [4, 4, 2, 2]


@pytest.mark.parametrize(
    "zone",
    [
        timezone(timedelta(hours=5.5)),
        timezone(timedelta(hours=-8)),
        tz.tzoffset("India", 19800),
        tz.tzutc(),
        tz.gettz("America/Argentina/Salta"),
    ],
    ids=str,
)
def test_key_time_zone_round_trips(zone, tmp_path):
    times = pd.DatetimeIndex(["2008-01-15", "2008-07-15", None], tz="UTC").tz_convert(zone)
    state = ROWS.to_pandas().assign(g=times).fit.moments("y", "p", by="g")
    actual = round_trip(state, tmp_path).summary().index
    expected = timezone(zone.utcoffset(None)) if isinstance(zone, tz.tzoffset) else zone
    assert actual.dtype == times.tz_convert(expected).dtype
    assert actual.tz_convert("UTC").equals(times.tz_convert("UTC"))
    polars_key = round_trip(state, tmp_path, host="polars").summary()["g"]
    assert polars_key.dt.epoch(times.unit).to_list()[:2] == times.asi8[:2].tolist()


@pytest.mark.parametrize("ordered", [False, True])
def test_pandas_categories_round_trip(ordered, tmp_path):
    df = ROWS.to_pandas().astype({"g": pd.CategoricalDtype(["z", "a"], ordered)})
    actual = round_trip(df.fit.moments("y", "p", by="g"), tmp_path).summary()
    pd.testing.assert_frame_equal(actual, df.fit.summary("y", "p", by="g"))


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [("lm", "lmh", "lmh"), ("mh", "lm", "lmh"), ("bd", "ac", "abcd"), ("zab", "baz", "abz")],
)
def test_added_categories_keep_order_unless_conflicting(backend, first, second, order):
    parts = [
        pl.DataFrame({"g": pl.Series(list(labels), dtype=pl.Enum(list(labels))), "y": 1, "p": 1})
        for labels in (first, second)
    ]
    state = sum(backend(part).fit.moments("y", "p", by="g") for part in parts)
    table = state.summary()
    assert list(table.index if backend.kind == "pandas" else table["g"]) == list(order)


def test_nan_and_null_keys_merge_in_pandas(tmp_path):
    """The second model has no prediction under NaN, so that row is not a common case."""
    rows = pl.DataFrame(
        {"g": [1, np.nan, None], "y": 0, "p": [1, 2, 3], "q": [1, None, 4]}, strict=False
    )
    state = rows.fit.moments("y", ["p", "q"], by="g")
    table = round_trip(state, tmp_path, host="pandas").summary(metrics=["n", "n_missing", "sse"])
    assert table.to_numpy().tolist() == [[1, 0, 1], [1, 0, 1], [1, 1, 9], [1, 1, 16]]
    assert table.index.get_level_values("g").isna().tolist() == [False, False, True, True]


@pytest.mark.parametrize("key", [LABELS["struct"], pl.Series([1, 2, 3]).cast(pl.Time)])
def test_key_type_unsupported_by_pandas_raises(key, tmp_path):
    with pytest.raises(TypeError, match="pandas cannot hold the key 'g'"):
        round_trip(ROWS.with_columns(g=key).fit.moments("y", "p", by="g"), tmp_path, host="pandas")


def test_key_that_polars_would_round_raises(tmp_path):
    df = ROWS.to_pandas().assign(g=np.array([2**60, 2**60 + 1, 0.5], object))
    with pytest.raises(TypeError, match="'g' mixes floats with integers"):
        round_trip(df.fit.moments("y", "p", by="g"), tmp_path)


def compute_state_with_loss(loss):
    fx.register_metric("custom", loss=loss)
    return ROWS.fit.moments("y", "p", metrics="custom")


def compute_class_error(y, p):
    if not np.isin(y, [0, 1, 2, 3]).all():
        raise ValueError("not a label")
    return abs(y - p)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda y, p: abs(y - p), lambda y, p: (y - p) ** 2),
        (lambda y, p: y - p, lambda y, p: p - y),
        (lambda y, p: abs(y - p), lambda y, p: 1.00001 * abs(y - p)),
        (lambda y, p: abs(y - p) > 5, lambda y, p: abs(y - p) >= 5),
        (lambda y, p: abs(y - p) > 7300, lambda y, p: abs(y - p) > 7400),
        (lambda y, p: abs(p / y - 1) > 0.1, lambda y, p: abs(p / y - 1) > 0.101),
        (lambda y, p: np.minimum(abs(y - p), 1e7), lambda y, p: abs(y - p)),
        (lambda y, p: p / (abs(y) + 1e-8), lambda y, p: p / (abs(y) + 1e-9)),
        (lambda y, p: p / y, lambda y, p: np.where(y == 0, 0, p / y)),
        (lambda y, p: abs(y - p), lambda y, p: abs(y - np.maximum(p, 0))),
        (compute_class_error, lambda y, p: 2 * compute_class_error(y, p)),
    ],
)
def test_redefined_loss_raises(old, new, tmp_path, isolated_registry):
    before, after = compute_state_with_loss(old), compute_state_with_loss(new)
    for state in (before, round_trip(before, tmp_path)):
        with pytest.raises(ValueError, match=r"do not match: sum\(user:custom\) stands for two"):
            state + after
        with pytest.raises(ValueError, match="kept another loss"):
            state.summary(metrics="custom")
        assert state.summary(metrics="sse").item() == 1


def test_equivalent_loss_from_another_process_adds(tmp_path, isolated_registry):
    program = (
        "import sys, numpy as np, polars as pl, fitexpr as fx;"
        "fx.register_metric('custom', loss=lambda a, b: a * np.log(a / b) - a + b);"
        "rows = pl.DataFrame({'y': [2], 'p': [1]});"
        "rows.fit.moments('y', 'p', metrics='custom').write_parquet(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "state"], check=True)
    state = compute_state_with_loss(lambda y, p: p - y * (1 - np.log(y / p)))
    total = (fx.read_moments(tmp_path / "state") + state).summary(metrics="custom").item()
    assert total == pytest.approx((2 * np.log(2) + 3 * np.log(3 / 4)) / 4)


def test_sum_with_format_1_file_keeps_loss_fingerprint(isolated_registry):
    stored_states.register_loss()
    old = fx.read_moments(FORMAT_1_PATH.parent / "v1" / "polars_one.parquet")
    total = old + stored_states.compute_state("polars", "one")
    fx.register_metric("log_cosh", loss=lambda y, p: y - p)
    with pytest.raises(ValueError, match="two losses"):
        total + stored_states.compute_state("polars", "one")


UNUSED_LABEL = "a customer of another report"


@pytest.mark.parametrize(
    "column",
    [
        lambda text: text,
        lambda text: text.cast(pl.Categorical(pl.Categories.random())),
        lambda text: text.cast(pl.Binary),
        lambda text: text.to_frame("a").to_struct(),
        lambda text: text.to_frame().select(pl.concat_list(pl.all())).to_series(),
        lambda text: text.to_pandas(),
        lambda text: text.cast(pl.Categorical).to_pandas(use_pyarrow_extension_array=True),
    ],
)
def test_pickle_and_file_omit_unused_labels(column, tmp_path):
    key = column(
        pl.Series("g", ["the first selected label", UNUSED_LABEL, "the second selected label"] * 2)
    )
    library = pl if isinstance(key, pl.Series) else pd
    rows = library.DataFrame({"g": key, "y": np.arange(6.0), "p": np.ones(6)})[2:4]
    state, model = rows.fit.moments("y", "p", by="g"), rows.fit.ols("y", "p", by="g")
    for original in (state, model, round_trip(state, tmp_path)):
        assert UNUSED_LABEL.encode() not in pickle.dumps(original)
        assert_tables_equal(pickle.loads(pickle.dumps(original)).summary(), original.summary())
    assert UNUSED_LABEL not in str(pl.read_parquet(tmp_path / "state").to_arrow()["g"])


def test_path_expands_home_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    state = ROWS.fit.moments("y", "p")
    state.write_parquet("~/state")
    assert list(tmp_path.iterdir()) == [tmp_path / "state"]
    assert_frame_equal(fx.read_moments("~/state").summary(), state.summary())
    with pytest.raises(FileNotFoundError, match=r"absent.state: there is no directory"):
        state.write_parquet("~/absent/state")


def test_failed_write_keeps_existing_file(tmp_path, monkeypatch):
    def write_partially(_, file, **__):
        file.write(b"half")
        raise OSError("disk full")

    state, path = ROWS.fit.moments("y", "p"), tmp_path / "state"
    state.write_parquet(path)
    monkeypatch.setattr(pl.DataFrame, "write_parquet", write_partially)
    with pytest.raises(OSError, match="disk full"):
        (state + state).write_parquet(path)
    assert list(tmp_path.iterdir()) == [path]
    assert np.array_equal(fx.read_moments(path).summary(), state.summary())
