"""Grouped R² on keys and columns of every kind, beside the faster of DuckDB and lazy polars."""

import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from timing import (
    R2,
    SQL_R2,
    P,
    W,
    extract_float_columns,
    measure_speedup,
    prepare_duckdb_query,
    print_header,
    print_row,
)

import fitexpr  # noqa: F401


@dataclass(frozen=True)
class Shape:
    row_count: int = 4_000_000
    group_count: int = 2000
    key: str = "integer"
    order: str = "shuffled"
    values: str = "Float64"

    @property
    def by(self):
        return ["g", "h"] if self.key == "two-column" else ["g"]

    def generate_frame(self):
        rng, g = np.random.default_rng(7), pl.col("g")
        draws = rng.random(self.row_count)
        y = rng.normal(1000, 150, self.row_count)
        data = {
            "g": (draws * self.group_count).astype(int),
            "y": y,
            "p": y + rng.normal(0, 50, self.row_count),
        }
        frame = pl.DataFrame(data).with_columns(w=rng.random(self.row_count))
        frame = frame.sort("g") if self.order == "sorted" else frame
        keys = {
            "integer": [g],
            "text": [pl.format("store {}", g).alias("g")],
            "categorical": [
                pl.format("store {}", g).cast(pl.Categorical(pl.Categories.random())).alias("g")
            ],
            "date": [(g + 18_000).cast(pl.Date)],
            "sparse": [g.hash().reinterpret(signed=True)],
            "two-column": [g // 40, (g % 40).alias("h")],
        }
        frame = frame.with_columns(keys[self.key]).rechunk()
        if self.values == "Float32":
            frame = frame.with_columns(pl.col("y", "p").cast(pl.Float32))
        return frame.with_columns(pl.when(W > 0.1).then(P)) if self.values == "nullable" else frame

    def to_pandas(self, frame):
        df = frame.to_pandas()
        return df.astype({"y": "Float64", "p": "Float64"}) if self.values == "nullable" else df


def measure_on_both_backends(shape):
    frame, by, has_nulls = shape.generate_frame(), shape.by, shape.values == "nullable"
    rows, keys = frame.lazy().drop_nulls("p") if has_nulls else frame.lazy(), ", ".join(by)
    sql = f"select {keys}, {SQL_R2} from t {'where p is not null' * has_nulls} group by {keys}"
    peers = {
        "lazy polars": rows.group_by(by).agg(R2).collect,
        "DuckDB": prepare_duckdb_query(frame, sql),
    }
    return [
        measure_speedup(
            str(shape),
            lambda data=data: data.fit.r2("y", "p", by=by),
            peers,
            extract_values=extract_float_columns,
            rtol=1e-4,
            budget_seconds=0.3,
        )
        for data in (shape.to_pandas(frame), frame)
    ]


def measure_bytes_per_row(shape):
    """Return a summary's peak bytes per row. On pandas, tracemalloc sees every allocation."""
    df = shape.to_pandas(shape.generate_frame())
    tracemalloc.start()
    df.fit.summary("y", "p", by="g")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / shape.row_count


SHAPES = {
    "integer keys": Shape(),
    "integer keys, 1M rows": Shape(1_000_000),
    "integer keys, 50M rows": Shape(50_000_000),
    "sorted": Shape(order="sorted"),
    **{
        f"{key} keys": Shape(key=key)
        for key in ("text", "categorical", "date", "sparse", "two-column")
    },
    **{f"{values} values": Shape(values=values) for values in ("nullable", "Float32")},
}

if __name__ == "__main__":
    group_counts = (10, 2000, 100_000)
    print_header(
        "4M rows; pandas / polars", *(f"{group_count:,} groups" for group_count in group_counts)
    )
    for name, shape in SHAPES.items():
        print_row(
            name,
            *(
                measure_on_both_backends(replace(shape, group_count=group_count))
                for group_count in group_counts
            ),
        )
    max_bytes = max(
        map(
            measure_bytes_per_row,
            (Shape(key="sparse"), Shape(key="text"), Shape(group_count=100_000)),
        )
    )
    print(f"\nA summary takes at most {max_bytes:.0f} extra bytes per row.")
