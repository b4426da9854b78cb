"""Every interface that computes one metric, behind one signature.

Each `call_*` function takes a polars frame with the truth in `y`, a metric's name, and its
arguments, which name columns. It returns a number, or None if the metric is undefined. Grouped
interfaces add a second group.
"""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fitexpr as fx

HAS_POLARS_2_2 = tuple(map(int, pl.__version__.split(".")[:2])) >= (2, 2)
needs_polars_2_2 = pytest.mark.skipif(not HAS_POLARS_2_2, reason="this streams from polars 2.2")
needs_pandas_col = pytest.mark.skipif(not hasattr(pd, "col"), reason="pd.col came with pandas 3")
needs_numpy_1_25 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "1.25.0", reason="numpy turns this error into a warning"
)
ignore_inplace_warning = pytest.mark.filterwarnings("ignore:The inplace keyword")

COLUMN_ARGUMENTS = ("pred", "weights", "baseline", "scale", "low", "high")


def force_batches(monkeypatch, row_count):
    """Make every LazyFrame stream in batches of `row_count` rows, as a large file would."""
    monkeypatch.setattr("fitexpr.backends.polars.lazy.BATCH_ROW_COUNT", row_count)
    monkeypatch.setattr("fitexpr.backends.polars.lazy.is_in_memory", lambda _: False)


def interleave_second_group(frame):
    """Return the rows as group 7, interleaved with copies of some of them as group 3."""
    first_group = frame.with_columns(g=pl.lit(7)).with_row_index("row")
    second_group = first_group.gather_every(2).with_columns(g=pl.lit(3))
    return (
        pl.concat([first_group, second_group])
        .sort("row", "g")
        .with_columns(pl.col("row").cast(pl.Int64))
    )


def to_pandas(frame):
    needs_arrow = any(isinstance(dtype, pl.Decimal) for dtype in frame.dtypes)
    return frame.to_pandas(use_pyarrow_extension_array=needs_arrow)


def resolve_column_arguments(arguments, column):
    names = {k: v for k, v in arguments.items() if k in COLUMN_ARGUMENTS and isinstance(v, str)}
    return arguments | {k: column(name) for k, name in names.items()}


def convert_pandas_value(value):
    assert value is not None
    return None if math.isnan(value) else value


def convert_polars_value(value):
    assert value is None or not math.isnan(value)
    return value


def get_group_value(result, name):
    return convert_polars_value(result.filter(g=7)[name][-1])


def build_expression(name, arguments):
    return getattr(pl.col("y").fit, name)(**arguments)


def call_function(frame, name, **arguments):
    data = resolve_column_arguments(arguments, lambda column: frame[column].to_numpy())
    return convert_pandas_value(getattr(fx, name)(frame["y"].to_numpy(), **data))


def call_pandas_series(frame, name, **arguments):
    df = to_pandas(frame)
    data = resolve_column_arguments(arguments, lambda column: df[column].iloc[::-1])
    return convert_pandas_value(getattr(df["y"].fit, name)(**data))


def call_pandas_frame(frame, name, **arguments):
    return convert_pandas_value(getattr(to_pandas(frame).fit, name)("y", **arguments))


def call_pandas_by(frame, name, **arguments):
    result = getattr(to_pandas(interleave_second_group(frame)).fit, name)("y", by="g", **arguments)
    assert result.name == name
    return convert_pandas_value(result[7])


def call_pandas_groupby(frame, name, **arguments):
    grouped = to_pandas(interleave_second_group(frame)).groupby("g")
    return convert_pandas_value(getattr(grouped.fit, name)("y", **arguments)[7])


def call_pandas_series_groupby(frame, name, **arguments):
    df = to_pandas(interleave_second_group(frame))
    method = getattr(df.groupby("g", sort=False)["y"].fit, name)
    return convert_pandas_value(method(**resolve_column_arguments(arguments, df.__getitem__))[7])


def call_pandas_apply(frame, name, **arguments):
    df = to_pandas(interleave_second_group(frame))
    data = resolve_column_arguments(arguments, df.__getitem__)
    result = df.groupby("g")[["y"]].apply(lambda d: getattr(d["y"].fit, name)(**data))
    return convert_pandas_value(result[7])


def call_pandas_fit_agg(frame, name, **arguments):
    grouped = to_pandas(interleave_second_group(frame)).groupby("g")
    value = grouped.fit.agg(value=getattr(fx, name)("y", **arguments)).loc[7, "value"]
    assert value is not pd.NA
    return convert_pandas_value(value)


def call_polars_series(frame, name, **arguments):
    return convert_polars_value(
        getattr(frame["y"].fit, name)(**resolve_column_arguments(arguments, frame.get_column))
    )


def call_polars_frame(frame, name, **arguments):
    return convert_polars_value(getattr(frame.fit, name)("y", **arguments))


def call_polars_by(frame, name, **arguments):
    return get_group_value(
        getattr(interleave_second_group(frame).fit, name)("y", by="g", **arguments), name
    )


def call_polars_summary(frame, name, pred="y", **arguments):
    return get_group_value(
        interleave_second_group(frame).fit.summary("y", pred, by="g", metrics=name, **arguments),
        name,
    )


def call_lazy_frame(frame, name, **arguments):
    return convert_polars_value(getattr(frame.lazy().fit, name)("y", **arguments).collect().item())


def call_lazy_by(frame, name, **arguments):
    query = getattr(interleave_second_group(frame).lazy().fit, name)("y", by="g", **arguments)
    return get_group_value(query.collect(), name)


def call_expr_select(frame, name, **arguments):
    return convert_polars_value(frame.select(build_expression(name, arguments)).item())


def call_expr_lazy_select(frame, name, **arguments):
    return convert_polars_value(
        frame.lazy().select(build_expression(name, arguments)).collect().item()
    )


def call_expr_agg(frame, name, **arguments):
    return get_group_value(
        interleave_second_group(frame).group_by("g").agg(build_expression(name, arguments)), name
    )


def call_expr_lazy_agg(frame, name, **arguments):
    query = (
        interleave_second_group(frame).lazy().group_by("g").agg(build_expression(name, arguments))
    )
    return get_group_value(query.collect(), name)


def call_expr_over(frame, name, **arguments):
    return get_group_value(
        interleave_second_group(frame).select("g", build_expression(name, arguments).over("g")),
        name,
    )


def call_expr_dynamic(frame, name, **arguments):
    windows = (
        interleave_second_group(frame)
        .lazy()
        .group_by_dynamic("row", every="1000000i", group_by="g")
    )
    return get_group_value(windows.agg(build_expression(name, arguments)).collect(), name)


def call_expr_rolling(frame, name, **arguments):
    windows = interleave_second_group(frame).rolling("row", period="1000000i", group_by="g")
    return get_group_value(windows.agg(build_expression(name, arguments)), name)


def call_expr_struct(frame, name, pred="y", **arguments):
    struct = pl.col("y").fit.summary(pred, metrics=[name], **arguments)
    return get_group_value(
        interleave_second_group(frame).group_by("g").agg(struct).unnest("summary"), name
    )


KERNEL_INTERFACES = [
    *(
        call_function,
        call_pandas_series,
        call_pandas_frame,
        call_pandas_by,
        call_pandas_groupby,
        call_pandas_series_groupby,
    ),
    *(
        call_pandas_apply,
        call_polars_series,
        call_polars_frame,
        call_polars_by,
        call_polars_summary,
        call_lazy_frame,
        call_lazy_by,
    ),
]
IN_MEMORY_INTERFACES = [
    interface for interface in KERNEL_INTERFACES if interface not in (call_lazy_frame, call_lazy_by)
]
EXPRESSION_INTERFACES = [
    *(
        call_expr_select,
        call_expr_lazy_select,
        call_expr_agg,
        call_expr_lazy_agg,
        call_expr_over,
        call_expr_dynamic,
    ),
    *(call_expr_rolling, call_expr_struct, call_pandas_fit_agg),
]
UNGROUPED_INTERFACES = [
    *(
        call_function,
        call_pandas_series,
        call_pandas_frame,
        call_polars_series,
        call_polars_frame,
        call_lazy_frame,
    ),
    *(call_expr_select, call_expr_lazy_select),
]
INTERFACES = KERNEL_INTERFACES + EXPRESSION_INTERFACES


def make_frame(**columns):
    """Return a polars frame from lists that may mix integers, floats and None."""
    return pl.DataFrame(
        {
            k: v if isinstance(v, pl.Series) else pl.Series(v, dtype=pl.Float64)
            for k, v in columns.items()
        }
    )


def has_in_memory_fallback(query):
    plan = query.show_graph(plan_stage="physical", engine="streaming", raw_output=True)
    return "in-memory-map" in plan
