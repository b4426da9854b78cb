"""Grouped R² on 5M rows through each interface, and polars expressions beside bare formulas."""

import polars as pl
import polars_ds
from sklearn.metrics import r2_score
from timing import (
    R2,
    SQL_R2,
    WEIGHTED_R2,
    P,
    Y,
    extract_float_columns,
    generate_predictions,
    measure_speedup,
    prepare_duckdb_query,
    print_header,
    print_row,
)

import fitexpr as fx

ROW_COUNT, GROUP_COUNTS = 5_000_000, (10, 1000, 100_000, 1_000_000)

EXPRESSIONS_AND_BARE_FORMULAS = {
    "`r2`": (fx.r2("y", "p"), R2),
    "`mae`": (fx.mae("y", "p"), (Y - P).abs().mean()),
    "`corr`": (fx.corr("y", "p"), pl.corr(Y, P)),
    "weighted `r2`": (fx.r2("y", "p", weights="w"), WEIGHTED_R2),
}


def build_comparisons(group_count):
    """Return the (fitexpr call, peers) pairs of each table row, by its label."""
    frame = generate_predictions(ROW_COUNT, group_count).with_columns(w=P.abs())
    df, lazy = frame.to_pandas(), frame.lazy().group_by("g")

    def run_pandas_by_hand():
        grouped = df.assign(square=(df["y"] - df["p"]) ** 2).groupby("g")
        return 1 - grouped["square"].mean() / grouped["y"].var(ddof=0)

    def build_eager_and_lazy(expression, name, peer_expression):
        eager = (
            lambda: frame.group_by("g").agg(expression),
            {name: lambda: frame.group_by("g").agg(peer_expression)},
        )
        return [eager, (lazy.agg(expression).collect, {name: lazy.agg(peer_expression).collect})]

    duckdb_query = prepare_duckdb_query(frame, f"select g, {SQL_R2} from t group by g")
    fastest_peers, grouped = (
        {"DuckDB": duckdb_query, "lazy polars": lazy.agg(R2).collect},
        lambda: df.groupby("g").fit.r2("y", "p"),
    )
    apply = {"apply": lambda: df.groupby("g").apply(lambda d: r2_score(d["y"], d["p"]))}
    return {
        "`df.fit.r2(by=)`, pandas / polars, against DuckDB or lazy polars": [
            (lambda data=data: data.fit.r2("y", "p", by="g"), fastest_peers) for data in (df, frame)
        ],
        "`groupby().fit.r2`, against pandas by hand": [(grouped, {"pandas": run_pandas_by_hand})],
        "`groupby().fit.r2`, against `apply`": [(grouped, apply)] * (group_count <= 1000),
        "the expression `r2`, eager / lazy, against polars-ds": build_eager_and_lazy(
            fx.r2("y", "p"), "polars-ds", polars_ds.query_r2("y", "p")
        ),
        **{
            f"the expression {name}, against a bare formula": build_eager_and_lazy(
                expression, "polars", peer_expression
            )
            * (group_count < 1_000_000)
            for name, (expression, peer_expression) in EXPRESSIONS_AND_BARE_FORMULAS.items()
        },
    }


if __name__ == "__main__":
    cells = {}
    for group_count in GROUP_COUNTS:
        for label, pairs in build_comparisons(group_count).items():
            speedups = [
                measure_speedup(
                    f"{label}, {group_count}",
                    *pair,
                    extract_values=extract_float_columns,
                    rtol=1e-4,
                    budget_seconds=0.5,
                )
                for pair in pairs
            ]
            cells.setdefault(label, []).append(speedups)
    print_header("5M rows", *(f"{group_count:,} groups" for group_count in GROUP_COUNTS))
    for label, row_cells in cells.items():
        print_row(label, *row_cells)
