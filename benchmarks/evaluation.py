"""Many metrics, slices, scaled errors across series and quantile forecasts."""

import numpy as np
import polars as pl
from timing import (
    SQUARED_ERROR,
    P,
    Y,
    extract_float_columns,
    generate_predictions,
    prepare_duckdb_query,
    print_peer_comparison,
)
from utilsforecast import losses

import fitexpr as fx

ROW_COUNT = 2_000_000
KEY_CARDINALITIES = {"store": 1000, "item": 200, "hour": 24, "weekday": 7}
KEYS, EDGES = [*KEY_CARDINALITIES, "region", "channel"], [80, 95, 105, 120]
SLICES = [*KEYS, fx.bins("p", EDGES), ("channel", "weekday")]
rng = np.random.default_rng(0)


SQL_METRICS = {
    "mse": "avg((y - {p}) * (y - {p}))",
    "rmse": "sqrt(avg((y - {p}) * (y - {p})))",
    "r2": "1 - avg((y - {p}) * (y - {p})) / var_pop(y)",
    "corr": "corr(y, {p})",
    "mae": "avg(abs(y - {p}))",
    "bias": "avg({p} - y)",
    "max_error": "max(abs(y - {p}))",
    "mape": "avg(abs((y - {p}) / y))",
    "smape": "avg(2 * abs(y - {p}) / (abs(y) + abs({p})))",
    "wape": "sum(abs(y - {p})) / sum(abs(y))",
}


def build_polars_metrics(model):
    p = pl.col(model)
    absolute_error, mse = (Y - p).abs(), ((Y - p) ** 2).mean()
    values = [
        mse,
        mse.sqrt(),
        1 - mse / Y.var(ddof=0),
        pl.corr(Y, p),
        absolute_error.mean(),
        (p - Y).mean(),
    ]
    values += [
        absolute_error.max(),
        (absolute_error / Y.abs()).mean(),
        (2 * absolute_error / (Y.abs() + p.abs())).mean(),
    ]
    values.append(absolute_error.sum() / Y.abs().sum())
    return [value.alias(f"{model}_{i}") for i, value in enumerate(values)]


def benchmark_many_metrics():
    models, frame = [f"m{i}" for i in range(5)], generate_predictions(5_000_000, 1000)
    frame = frame.with_columns(**{m: frame["y"] + rng.normal(0, 5, frame.height) for m in models})
    columns = ", ".join(
        f"{sql.format(p=m)} {m}_{k}" for m in models for k, sql in SQL_METRICS.items()
    )
    peers = {
        "DuckDB": prepare_duckdb_query(frame, f"select g, {columns} from t group by g"),
        "lazy polars": frame.lazy()
        .group_by("g")
        .agg(e for m in models for e in build_polars_metrics(m))
        .collect,
    }
    print_peer_comparison(
        "ten metrics of five models, 5M rows",
        [frame],
        lambda df: df.fit.summary("y", models, by="g", metrics=list(SQL_METRICS)),
        lambda df: peers,
        extract_values=extract_float_columns,
    )


def generate_sliced_frame():
    return generate_predictions(ROW_COUNT, 50).with_columns(
        **{name: rng.integers(0, size, ROW_COUNT) for name, size in KEY_CARDINALITIES.items()},
        region=pl.format("region {}", pl.col("g") % 12),
        channel=pl.Series(
            rng.choice(["web", "shop", "app"], ROW_COUNT), dtype=pl.Enum(["web", "shop", "app"])
        ),
    )


def benchmark_slices():
    frame, keys, edges = generate_sliced_frame(), KEYS, EDGES
    metrics = {"rmse": SQUARED_ERROR.mean().sqrt(), "r2": 1 - SQUARED_ERROR.mean() / Y.var(ddof=0)}
    binned = pl.sum_horizontal(P > edge for edge in edges).alias("bin")  # noqa: SIM300
    groupings = [*keys, binned, ["channel", "weekday"]]
    queries = [
        frame.lazy().select(**metrics),
        *(frame.lazy().group_by(k).agg(**metrics) for k in groupings),
    ]
    sets = ", ".join(f"({key})" for key in ["", *keys, "bin", "channel, weekday"])
    sql = f"""
        select sqrt(avg((y - p) * (y - p))), 1 - avg((y - p) * (y - p)) / var_pop(y)
        from (select *, {" + ".join(f"(p > {edge})::int" for edge in edges)} as bin from t)
        group by grouping sets ({sets})
    """
    peers = {
        "lazy polars": lambda: pl.concat(
            table.select(*metrics) for table in pl.collect_all(queries)
        ),
        "DuckDB": prepare_duckdb_query(frame, sql),
    }
    print_peer_comparison(
        "eight slices, 2M rows",
        [frame],
        lambda df: df.fit.summary("y", "p", slices=SLICES, metrics=list(metrics)),
        lambda df: peers,
        extract_values=extract_float_columns,
    )


def benchmark_scaled_errors():
    series, days, models = 30_000, 128, ["a", "b", "c"]
    y = rng.poisson(3, series * days).astype(float)
    frame = pl.DataFrame(
        {
            "unique_id": np.arange(series).repeat(days),
            "ds": np.tile(np.arange(days), series),
            "y": y,
        }
    )
    train = frame.filter(pl.col("ds") < 100)
    test = frame.filter(pl.col("ds") >= 100)
    test = test.with_columns(**{model: Y + rng.normal(size=test.height) for model in models})

    def run_fitexpr(train, test):
        scales = train.fit.naive_scale("y", by="unique_id", on="ds", season=7)
        table = test.fit.summary(
            "y", models, metrics=["mase", "rmsse"], scale=scales, across="unique_id"
        )
        return table[["mase", "rmsse"]].to_numpy().T

    def run_utilsforecast(train, test):
        tables = (loss(test, models, 7, train) for loss in (losses.mase, losses.rmsse))
        return [table[models].to_numpy().mean(axis=0) for table in tables]

    print_peer_comparison(
        "MASE and RMSSE from history, 30,000 series, three models",
        [train, test],
        run_fitexpr,
        lambda *frames: {"utilsforecast": lambda: run_utilsforecast(*frames)},
        extract_values=np.array,
    )


def benchmark_quantiles():
    levels = {(i + 1) / 10: f"q{i}" for i in range(9)}
    frame = generate_predictions(ROW_COUNT, 1000).with_columns(
        (P + 20 * (a - 0.5)).alias(c) for a, c in levels.items()
    )
    frame = frame.with_columns(**{"m-lo-80": "q0", "m-hi-80": "q8"})

    def run_fitexpr(df):
        return df.fit.quantiles("y", levels, by="g", intervals=[0.8])[["pinball", "coverage_80"]]

    def run_utilsforecast(df):
        loss = losses.mqloss(df, {"m": list(levels.values())}, np.array(list(levels)), id_col="g")
        covered = losses.coverage(df, ["m"], 80, id_col="g")
        return pl.DataFrame({"pinball": loss["m"].to_numpy(), "covered": covered["m"].to_numpy()})

    peers = lambda df: {"utilsforecast": lambda: run_utilsforecast(df)}  # noqa: E731
    print_peer_comparison(
        "nine quantiles with coverage, 2M rows",
        [frame],
        run_fitexpr,
        peers,
        extract_values=extract_float_columns,
    )


if __name__ == "__main__":
    for benchmark in (
        benchmark_many_metrics,
        benchmark_slices,
        benchmark_scaled_errors,
        benchmark_quantiles,
    ):
        benchmark()
